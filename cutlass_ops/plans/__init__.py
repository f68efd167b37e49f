"""The public plans, and the path of a call through them."""
