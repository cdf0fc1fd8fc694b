"""Finding and loading a model, and running it on a prefix tree.

Read prefix_tree.py, tree_attention.py, fused_layer.py and lm_head.py first. trial.py decides
whether a model can run there, and layers/ has what is particular to a kind of layer.
"""
