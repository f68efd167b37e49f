"""Small models from the configs of Hugging Face and torchvision, each with the keywords of a call."""

import torch
import transformers as hf

WIDTH, TOKENS, WORDS = 64, 24, 256
_BERT = {"hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
_DECODER = _BERT | {
    "vocab_size": WORDS,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "use_cache": False,
    "pad_token_id": 0,
}
_STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _words():
    words = torch.randint(3, WORDS, (3, TOKENS))
    return {"input_ids": words, "labels": words}


def _decoder(name, **more):
    return lambda: (getattr(hf, f"{name}ForCausalLM")(getattr(hf, f"{name}Config")(**_DECODER, **more)), _words())


def _gpt2():
    steady = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=WIDTH, n_layer=2, n_head=2, use_cache=False, **steady)
    return hf.GPT2LMHeadModel(config), _words()


def _vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**_BERT, image_size=32, patch_size=8, num_labels=10))
    return model, {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.arange(3)}


def _t5():
    sizes = {"vocab_size": WORDS, "d_model": WIDTH, "d_kv": 32, "d_ff": 192, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**sizes, dropout_rate=0.0, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config), _words() | {"use_cache": False}


def _whisper():
    parts = {"layers": 1, "attention_heads": 2, "ffn_dim": 192}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in parts.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = hf.WhisperConfig(vocab_size=WORDS, d_model=WIDTH, max_source_positions=16, use_cache=False, **sizes, **ids)
    given = {"input_features": torch.randn(3, 80, 32), "labels": _words()["labels"]}
    return hf.WhisperForConditionalGeneration(config), given


def _lora():
    import peft

    model, given = MODELS["llama"]()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)), given


def _hugging_face_resnet():
    config = hf.ResNetConfig(embedding_size=64, hidden_sizes=[256, 256], depths=[1, 2], num_labels=16)
    return hf.ResNetForImageClassification(config).eval(), {
        "pixel_values": torch.randn(2, 3, 32, 32),
        "labels": torch.arange(2),
    }


def resnet50():
    import torchvision

    return torchvision.models.resnet50(num_classes=16).eval(), {"x": torch.randn(2, 3, 64, 64)}


MODELS = {
    "llama": _decoder("Llama"),
    "qwen": _decoder("Qwen2"),
    "gemma": _decoder("Gemma2"),
    "phi": _decoder("Phi3"),
    "gpt2": _gpt2,
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(vocab_size=WORDS, **_BERT, **_STEADY)), _words()),
    "vit": _vit,
    "t5": _t5,
    "whisper": _whisper,
    "lora": _lora,
    "resnet": _hugging_face_resnet,
}


def built(make, device, dtype):
    torch.manual_seed(0)
    model, given = make()

    def moved(value):
        return value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value

    return model.to(device, dtype), {name: moved(value) for name, value in given.items()}
