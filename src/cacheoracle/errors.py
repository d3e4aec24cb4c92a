"""The one exception that the package raises for input it cannot use."""


class CacheOracleError(Exception):
    """The input cannot be judged. The message names the file, the cause and the fix."""
