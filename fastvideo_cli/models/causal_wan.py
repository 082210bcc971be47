"""Wan, distilled to make its video chunk by chunk, as FastVideo stores it."""

from typing import ClassVar

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Configs
from fastvideo_cli.models.wan import Wan
from fastvideo_cli.settings.overrides import Overrides

PIPELINE = "WanCausalDMDPipeline"
TRANSFORMER = "CausalWanTransformer3DModel"
STOCK_CLASSES = {"transformer": "WanTransformer3DModel", "scheduler": "FlowMatchEulerDiscreteScheduler"}


class CausalWan(Wan):
    name = "causal Wan"
    stored_as = (PIPELINE,)
    trained_settings: ClassVar[Overrides] = {"chunk_frames": 3}

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        if "transformer_2" in configs:
            raise InputError(
                "Causal checkpoints with two experts, such as SFWan2.2, are not supported: they were trained with "
                "another first chunk and another rule for adding noise."
            )


def with_stock_classes(configs: Configs) -> Configs:
    """Any other checkpoint's are returned as they are. The network is diffusers' own, and the scheduler is not used."""
    index = configs["model_index"]
    transformer_class = configs.get("transformer", {}).get("_class_name")
    if index.get("_class_name") != PIPELINE and transformer_class != TRANSFORMER:
        return configs
    stock = {"model_index": {**index, "_class_name": PIPELINE}}
    for component, class_name in STOCK_CLASSES.items():
        if component in configs:
            stock["model_index"][component] = ["diffusers", class_name]
            stock[component] = {"shift": 1.0} if component == "scheduler" else dict(configs[component])
            stock[component]["_class_name"] = class_name
    return {**configs, **stock}
