"""The terms that `label_smoothed_xent_w` can add to its cross entropy, in any combination.

For each pass of the model, a target `y` costs

    (1 - alpha) * cross entropy + alpha * w[y] * T^2 * divergence + its share of the CTC and alignment terms

with `alpha` 0 if there is no teacher. R-Drop makes two passes, adds both costs, and then its own divergence.

Each file has a term's flags, as a config, and a class with three attributes: `config`; `switch`, the field that turns
the term on; and `logged`, its names in the log.
"""
