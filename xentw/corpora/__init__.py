"""The training data of fairseq's tasks: how often each class is a target, and which corpus a row is from."""
