"""Layers that carry a state from token to token: Gated DeltaNet, Mamba-2 and short convolutions.

Here C is a convolution's channels and W its width, K and V are a head's key and value sizes, and L is a segment's rows.
"""
