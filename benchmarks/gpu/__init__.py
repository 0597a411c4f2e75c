"""The measurements of `make gpu-check`. They need no network, no model files and no compiled extension."""
