"""Run the reference model. Only a back end's folder imports a framework; the rest goes through `Backend`."""
