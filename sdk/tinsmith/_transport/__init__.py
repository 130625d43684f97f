"""How calls travel: the connection, retries, order and bundling."""
