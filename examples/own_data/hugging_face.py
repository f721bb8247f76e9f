"""A model from `transformers`, unchanged: is a squared ReLU better than GELU in a tiny GPT-2?

python -m stagebench.run examples/own_data/hugging_face.py --compiled --set path=shakespeare.txt
"""

from transformers import GPT2Config, GPT2LMHeadModel

from stagebench import Arm, Study, text_track

CONTEXT = 32


def gpt2(data, activation):
    shape = {"vocab_size": data.outputs, "n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 2}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    unused = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    return GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, **unused, activation_function=activation))


def study(path="shakespeare.txt", windows=6400):
    return Study(
        "hugging_face",
        text_track(path, CONTEXT, windows=windows),  # the track's loss takes the model's `.logits`
        baseline=Arm("GELU", lambda data: gpt2(data, "gelu")),
        idea=Arm("squared ReLU", lambda data: gpt2(data, "relu2")),
        epochs=1,
        batch_size=16,
    )
