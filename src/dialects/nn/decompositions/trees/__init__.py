"""Ensembles of decision trees, from a model's lists of nodes to `nn.tree_ensemble`."""
