"""Kitchen inside diffusers. Importing this does not import diffusers."""
