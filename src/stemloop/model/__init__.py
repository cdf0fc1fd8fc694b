"""Finding and loading a model, and running it on a prefix tree.

Read prefix_tree.py, tree_attention.py, fused_layer.py and lm_head.py first. A new model family goes
in families.py.
"""
