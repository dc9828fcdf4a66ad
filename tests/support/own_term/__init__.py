"""A `--user-dir` package: a criterion that penalises large outputs of the decoder's last layer."""

from dataclasses import dataclass

from fairseq.criterions import register_criterion

from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, flag


@dataclass
class WithActivationPenaltyConfig(LabelSmoothedXentWConfig):
    activation_weight: float = flag(0.1, "add this times the mean square of each position's last hidden state")


@register_criterion("with_activation_penalty", dataclass=WithActivationPenaltyConfig)
class WithActivationPenalty(LabelSmoothedXentWCriterion):
    terms = ("activation_loss",)

    def evaluate(self, batch):
        outcome, terms = super().evaluate(batch)
        hidden = batch.net_output[1]["inner_states"][-1].transpose(0, 1)  # sentences x time x width
        penalty = hidden.float().square().mean(-1) * (batch.target != self.padding_idx)
        loss = outcome.loss + self.cfg.activation_weight * (penalty.sum() if batch.reduce else penalty)
        return outcome._replace(loss=loss), terms | {"activation_loss": penalty}
