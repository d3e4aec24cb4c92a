"""An engine's output and a model go in, and one result comes out: measure the noise, locate, screen, fit, confirm."""
