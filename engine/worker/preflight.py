"""Refusing a model from its config alone, before its weights are downloaded.

The frontend runs this as a process of its own, since it imports torch and perhaps a model's code.
"""

import asyncio

import torch

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.ipc.mailbox import Mailbox
from engine.ipc.parent import ParentLink
from engine.models.config import ModelConfig, read_config
from engine.models.encoders import is_encoder
from engine.models.families import NotNative, parse_config
from engine.models.files import path_of
from engine.models.quantization import Quantizer
from engine.models.vision_families import family_of
from engine.models.whisper import is_whisper
from engine.protocol.messages import CheckModel, ModelChecked
from engine.worker.encoder.loading import check_encoder
from engine.worker.model_loader import reason_for_transformers, refuse_native_only, text_config
from engine.worker.speech.loading import check_whisper


def check_model(settings: EngineConfig, config: ModelConfig) -> None:
    """Raises what loading would raise for a mechanism that is not supported."""
    if is_encoder(config):
        check_encoder(settings, config)
        return
    if is_whisper(config):
        check_whisper(settings, config)
        return
    quantizer = Quantizer(settings.quantization, config.fields.get("quantization_config"))
    if quantizer.is_mxfp4 and config.fields.get("model_type") != "gpt_oss":
        raise config.refusal("mxfp4 is supported only for the experts of gpt_oss")
    if not (reason := reason_for_transformers(settings, config)):
        family = family_of(config)
        fields = family.text_fields(config) if family else config.fields
        try:
            parse_config(config, fields, settings.max_model_len)
            return
        except NotNative as error:
            if settings.model_impl == "native":
                raise
            reason = str(error)
    refuse_native_only(settings, reason)
    _check_transformers(settings, text_config(config), reason)


def _check_transformers(settings: EngineConfig, config: ModelConfig, reason: str) -> None:
    # transformers is slow to import.
    from engine.models.transformers_backend.dry_run import dry_run
    from engine.models.transformers_backend.meta_model import MetaModel, UnsupportedModel

    try:
        try:
            with torch.device("meta"):  # Some models fill each weight as they make it.
                model = MetaModel(config, torch.float32, settings.trust_remote_code)
        except UnsupportedModel:  # Others cannot be built there.
            model = MetaModel(config, torch.float32, settings.trust_remote_code)
        if not (length := settings.max_model_len or model.context):
            raise UnsupportedModel("its config gives no context, so max_model_len must be set")
        dry_run(model.module, length)
    except UnsupportedModel as error:
        name = f"transformers' {config.fields.get('model_type')}"
        raise EngineError(f"{reason}, and {name} cannot run on paged attention: {error}") from None


async def main() -> None:
    inbox: Mailbox[CheckModel] = Mailbox()
    parent = ParentLink(CheckModel, inbox)
    await parent.open()
    while True:  # until the parent closes the link
        (request,), refusal = await inbox.receive(), None
        try:
            config = read_config(path_of(request.folder), request.config.hf_overrides)
            await asyncio.to_thread(check_model, request.config, config)
        except EngineError as error:
            refusal = str(error)
        parent.send(ModelChecked(refusal))


if __name__ == "__main__":
    asyncio.run(main())
