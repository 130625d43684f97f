"""Speed and memory beside a peer, in one run and on the same work: `make bench`."""
