"""The catalogue of porting mistakes. Each file finds one family of them in a model, as edits of its operations."""
