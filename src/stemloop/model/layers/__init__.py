"""What is particular to a kind of layer on the prefix tree, one file for each kind.

../swap.py puts them into a model. Its own modules and parameters stay, so that peft, FSDP and
saving see no difference.
"""
