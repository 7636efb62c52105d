"""Raising: turning the formula of an `nn.generic` into the named ops that the graph passes know."""
