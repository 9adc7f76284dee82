"""A KDA or Gated DeltaNet layer from fla's kernels, chained as a model chains them."""

import importlib
from typing import Any

import torch
from torch.nn.functional import pad

from gpu_check.cases import Case
from gpu_check.with_torch.reference import Tensors

DEFAULT_NORM_EPS = 1e-5


def fla_function(module: str, name: str) -> Any:
    """Raises ImportError where fla is not installed."""
    return getattr(importlib.import_module(f"fla.{module}"), name)


class FlaLayer:
    """For equal sequences, which fla takes as a batch. Only the first call continues from the case's states."""

    def __init__(self, case: Case, tensors: Tensors) -> None:
        self.spec = case.spec
        self.tensors = tensors
        self.batch_shape = (len(case.batch), case.batch[0].q)
        self.decodes = case.batch[0].q == 1
        slots = tensors["state_indices"].long()
        self.state = tensors["state"][slots]
        if "conv_state" in tensors:
            widths = [tensors[name][0].numel() for name in "qkv"]
            self.conv_weights = dict(zip("qkv", tensors["conv_weight"].split(widths), strict=True))
            # fla keeps [N, C, conv_width], with one input more than it needs.
            histories = pad(tensors["conv_state"][slots].mT, (1, 0)).split(widths, dim=1)
            self.histories = {name: history.contiguous() for name, history in zip("qkv", histories, strict=True)}

    def batched(self, name: str) -> torch.Tensor:
        return self.tensors[name].unflatten(0, self.batch_shape)

    def convolved(self, name: str) -> torch.Tensor:
        x = self.batched(name)
        if "conv_width" not in self.spec:
            return x
        history, options = self.histories[name], {"weight": self.conv_weights[name], "activation": "silu"}
        if self.decodes:
            y, _ = fla_function("modules.causal_conv1d", "causal_conv1d_update")(x.flatten(1), history, **options)
        else:
            convolve = fla_function("modules.causal_conv1d", "causal_conv1d")
            y, _ = convolve(x.flatten(2), initial_state=history, output_final_state=True, **options)
        return y.view_as(x)

    def recurrence(self) -> torch.Tensor:
        family = "gated_delta_rule" if self.spec.get("decay") == "head" else "kda"
        options = {"lower_bound": self.spec["lower_bound"]} if self.spec.get("gate") == "bounded" else {}
        if options and not self.decodes:
            options["safe_gate"] = True
        out, _ = fla_function(f"ops.{family}", f"fused_recurrent_{family}" if self.decodes else f"chunk_{family}")(
            **{name: self.convolved(name) for name in "qkv"},
            g=self.batched("g"),
            beta=self.batched("beta"),
            A_log=self.tensors["A_log"],
            dt_bias=self.tensors["dt_bias"].flatten(),
            initial_state=self.state,
            output_final_state=True,
            state_v_first=self.spec["state_layout"] == "vk",
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            **options,
        )
        return out

    def __call__(self) -> Tensors:
        with torch.inference_mode():
            out = self.recurrence()
            if "output_norm" in self.spec:
                norm = fla_function("modules.norm.fused_norm_gate", "rms_norm_gated")
                options = {"activation": self.spec["output_norm"], "eps": self.spec.get("norm_eps", DEFAULT_NORM_EPS)}
                out = norm(out, self.batched("z"), self.tensors["norm_weight"], None, **options)
        return {"out": out}
