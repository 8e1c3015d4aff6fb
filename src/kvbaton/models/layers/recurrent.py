"""Recurrent layers, which keep a state of a fixed size instead of keys and values."""

from kvbaton.models.layers.basic import BasicLayers


class RecurrentLayers(BasicLayers):
    pass
