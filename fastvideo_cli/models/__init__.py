"""One file per model family."""

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.causal_wan import CausalWan
from fastvideo_cli.models.cogvideox import CogVideoX
from fastvideo_cli.models.family import Configs, Family
from fastvideo_cli.models.fastwan import FastWan
from fastvideo_cli.models.hunyuan import HunyuanVideo, HunyuanVideo15
from fastvideo_cli.models.ltx import LTXCondition, LTXVideo
from fastvideo_cli.models.ltx2 import LTX2
from fastvideo_cli.models.sana import SanaVideo
from fastvideo_cli.models.stepvideo.family import StepVideo
from fastvideo_cli.models.vace import WanVACE
from fastvideo_cli.models.wan import Wan

FAMILIES: tuple[type[Family], ...] = (
    Wan,
    FastWan,
    CausalWan,
    WanVACE,
    CogVideoX,
    HunyuanVideo,
    HunyuanVideo15,
    LTXVideo,
    LTXCondition,
    LTX2,
    SanaVideo,
    StepVideo,
)


def detect(configs: Configs, source: object) -> Family:
    pipeline = configs["model_index"].get("_class_name")
    for family in FAMILIES:
        if pipeline in (family.stored_as or family.pipelines):
            try:
                return family(configs)
            except (KeyError, TypeError) as error:
                raise InputError(
                    f"The configs of {source} lack or garble {error}, which {family.name} needs."
                ) from None
    supported = "; ".join(f"{family.name} ({', '.join(family.stored_as or family.pipelines)})" for family in FAMILIES)
    raise InputError(f"{source} is a {pipeline}, which is not supported. These are: {supported}.")
