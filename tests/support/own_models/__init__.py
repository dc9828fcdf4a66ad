"""A `--user-dir` of models with a `forward` of their own, and a model and a task that declare one of xentw's flags."""

from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from torch import nn


@register_model("joint")
class JointModel(TransformerModel):
    """Returns what CTC and guided alignment need. Its CTC head sees each source position three times."""

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.encoder.ctc_proj = nn.Linear(args.encoder_embed_dim, len(task.target_dictionary))
        return model

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        encoded = self.encoder(src_tokens, src_lengths)
        logits, extra = self.decoder(prev_output_tokens, encoded, alignment_layer=0, alignment_heads=1)
        assert logits.shape[:2] == prev_output_tokens.shape
        return logits, extra | {"encoder_out": encoded, "lengths": src_lengths}

    def get_ctc_target(self, sample):
        return sample["target"], (sample["target"] != 1).sum(1)

    def get_ctc_output(self, net_output, sample):
        frames = net_output[1]["encoder_out"]["encoder_out"][0].repeat_interleave(3, dim=0)
        return self.encoder.ctc_proj(frames).float().log_softmax(-1), 3 * net_output[1]["lengths"]


@register_model("with_a_spare_head")
class WithASpareHead(TransformerModel):
    """Returns a second output that no criterion uses, as `--find-unused-parameters` allows."""

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.spare = nn.Linear(args.encoder_embed_dim, 2)
        return model

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        encoded = self.encoder(src_tokens, src_lengths)
        logits, _ = self.decoder(prev_output_tokens, encoded)
        return logits, {"spare": self.spare(encoded["encoder_out"][0])}


@register_model("with_its_own_ctc_weight")
class WithItsOwnCtcWeight(TransformerModel):
    @staticmethod
    def add_args(parser):
        TransformerModel.add_args(parser)
        parser.add_argument("--ctc-weight", type=float, default=0.3)


for name in ("joint", "with_a_spare_head", "with_its_own_ctc_weight"):
    register_model_architecture(name, name)(base_architecture)


@register_task("with_its_own_teacher", dataclass=TranslationConfig)
class WithItsOwnTeacher(TranslationTask):
    @classmethod
    def add_args(cls, parser):
        super().add_args(parser)
        parser.add_argument("--teacher")
