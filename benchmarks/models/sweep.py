"""Thirty architectures beyond the headline rows, in small variants, to find what nobody tuned."""

from functools import partial

from benchmarks.models.architectures import (
    from_segmentation,
    from_timm,
    from_torchvision,
    from_transformers,
)

_ENCODER = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
_text = partial(from_transformers, shape=(1, 40), tokens=True, vocab_size=1000)

# These have 2-D convolutions, and so an nhwc form.
CONVOLUTIONAL = {
    "densenet121": partial(from_torchvision, "densenet121", 96),
    "googlenet": partial(from_torchvision, "googlenet", 96, aux_logits=False, init_weights=False),
    "regnet_y_400mf": partial(from_torchvision, "regnet_y_400mf", 96),
    "deeplabv3_mobilenet": partial(from_segmentation, "deeplabv3_mobilenet_v3_large", 128),
    "ghostnet_050": partial(from_timm, "ghostnet_050", 96),
    "resnest14d": partial(from_timm, "resnest14d", 96),
    "convnextv2_atto": partial(from_timm, "convnextv2_atto", 128),
    "edgenext_xx_small": partial(from_timm, "edgenext_xx_small", 128),
    "focalnet_tiny": partial(from_timm, "focalnet_tiny_srf", 128),
    "poolformer_s12": partial(from_timm, "poolformer_s12", 128),
    "vit_tiny": partial(from_timm, "vit_tiny_patch16_224", depth=3),
    "cait_xxs": partial(from_timm, "cait_xxs24_224", depth=2),
    "xcit_nano": partial(from_timm, "xcit_nano_12_p16_224", depth=2),
    "pit_ti": partial(from_timm, "pit_ti_224", depth=(1, 1, 1)),
    "pvt_v2_b0": partial(from_timm, "pvt_v2_b0", 128, depths=(1, 1, 1, 1)),
    "levit_128s": partial(from_timm, "levit_128s", depth=(1, 1, 1)),
    "swinv2_tiny": partial(from_timm, "swinv2_tiny_window8_256", 256, depths=(2, 2, 1, 1)),
    "davit_tiny": partial(from_timm, "davit_tiny", depths=(1, 1, 1, 1)),
    "mobilevitv2_050": partial(from_timm, "mobilevitv2_050", 128),
    "resmlp_12": partial(from_timm, "resmlp_12_224"),
    "gmlp_ti": partial(from_timm, "gmlp_ti16_224"),
    "segformer": partial(
        from_transformers,
        "SegformerForSemanticSegmentation",
        (1, 3, 128, 128),
        field="logits",
        depths=[1, 1, 1, 1],
    ),
    "audio_spectrogram": partial(
        from_transformers, "ASTModel", (1, 100, 64), max_length=100, num_mel_bins=64, **_ENCODER
    ),
}

SEQUENTIAL = {
    "gpt2": partial(
        _text, "GPT2Model", n_embd=96, n_head=4, n_layer=2, bos_token_id=0, eos_token_id=0
    ),
    "llama": partial(_text, "LlamaModel", num_key_value_heads=2, **_ENCODER),
    "gpt_neox": partial(_text, "GPTNeoXModel", **_ENCODER),
    "t5_encoder": partial(
        _text, "T5EncoderModel", d_model=96, d_kv=24, d_ff=192, num_heads=4, num_layers=2
    ),
    "convbert": partial(_text, "ConvBertModel", embedding_size=96, **_ENCODER),
    "squeezebert": partial(_text, "SqueezeBertModel", embedding_size=96, **_ENCODER),
    "wav2vec2": partial(
        from_transformers, "Wav2Vec2Model", (1, 8000), conv_dim=(64,) * 7, **_ENCODER
    ),
}
