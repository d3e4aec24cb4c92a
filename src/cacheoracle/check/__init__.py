"""One dump and a model in, one result out: search the catalogue of mistakes, fit them, and confirm them."""
