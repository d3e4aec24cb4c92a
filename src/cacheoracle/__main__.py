from cacheoracle.cli import main

main()
