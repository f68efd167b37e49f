"""Our own Hopper kernel, for products, groups of them and convolutions. Its headers are in sm90/."""
