"""The crowd benchmark's task: name the topic of a bank's customer message, out of 32, in one token.

Only one matrix of SmolLM2-135M's last layer is trained, so what the rest of the model makes of each prompt is computed
once and cached. The messages are from BANKING77 (Casanueva et al. 2020, CC BY 4.0).
"""

import csv
import os
import random
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.errors import PulseError
from scripts.experiments.learning.parts import SMOL, model_folder

# The word that answers each of the data set's categories. Each starts with a token of its own.
WORDS = {
    "card_arrival": "arrival", "exchange_rate": "exchange", "request_refund": "refund",
    "transfer_timing": "time", "age_limit": "age", "atm_support": "ATM", "change_pin": "PIN",
    "country_support": "country", "lost_or_stolen_phone": "phone", "lost_or_stolen_card": "stolen",
    "terminate_account": "close", "passcode_forgotten": "password", "verify_my_identity": "identity",
    "visa_or_mastercard": "Visa", "apple_pay_or_google_pay": "Apple", "automatic_top_up": "automatic",
    "cancel_transfer": "cancel", "card_about_to_expire": "expire", "card_linking": "link",
    "compromised_card": "fraud", "declined_card_payment": "declined", "edit_personal_details": "address",
    "getting_virtual_card": "virtual", "pending_card_payment": "pending",
    "transaction_charged_twice": "duplicate", "card_payment_fee_charged": "fee", "top_up_limits": "limit",
    "receiving_money": "salary", "activate_my_card": "activate", "wrong_amount_of_cash_received": "cash",
    "verify_source_of_funds": "source", "getting_spare_card": "extra",
}  # fmt: skip
PROMPT = 'Message: "{}"\nIn one word, the topic is:'
LONGEST = 32  # tokens in a prompt
ROWS = {"train": 3200, "test": 960}


def banking77() -> Path:
    folder = Path(os.environ.get("BANKING77", "banking77")).resolve()
    if not (folder / "train.csv").exists():
        raise PulseError(
            f"{folder} has no train.csv: set BANKING77 to the folder with the tutorial's two files"
        )
    return folder


def features(folder: Path) -> dict[str, Tensor]:
    """The last layer's `o_proj`, the final `norm`, and the output `head`'s rows for `WORDS`.

    For each prompt's last token, a split has that matrix's `SPLIT.inputs`, the `SPLIT.rest` of the final residual
    stream without its output, and the `SPLIT.label`. The first call takes some five minutes.
    """
    if not (path := folder / "topics.safetensors").exists():
        save_file(_computed(), partial := path.with_suffix(f".{os.getpid()}"))
        partial.replace(path)
    return load_file(path)


@torch.no_grad()
def _computed() -> dict[str, Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    data, folder = banking77(), model_folder(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    words = [tokenizer(" " + word)["input_ids"][0] for word in WORDS.values()]
    last, seen = model.model.layers[-1], {}
    found = {"o_proj": last.self_attn.o_proj.weight, "norm": model.model.norm.weight}
    found["head"] = model.lm_head.weight[words]
    for name, module in ("inputs", last.self_attn.o_proj), ("rest", model.model.norm):
        module.register_forward_pre_hook(lambda _, given, name=name: seen.update({name: given[0][:, -1]}))
    for split, most in ROWS.items():
        with (data / f"{split}.csv").open(encoding="utf-8", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["category"] in WORDS]
        random.Random(0).shuffle(rows)
        encoded = [(tokenizer(PROMPT.format(row["text"].strip()))["input_ids"], row) for row in rows]
        encoded = [(tokens, row) for tokens, row in encoded if len(tokens) <= LONGEST][:most]
        by_length, order, parts = defaultdict(list), [], defaultdict(list)
        for index, (tokens, _) in enumerate(encoded):
            by_length[len(tokens)].append(index)
        for indices in by_length.values():
            for batch in torch.tensor(indices).split(32):
                model.model(torch.tensor([encoded[index][0] for index in batch]), use_cache=False)
                order.append(batch)
                for name, tensor in seen.items():
                    parts[name].append(tensor.clone())
        found |= {
            f"{split}.{name}": torch.cat(part)[torch.cat(order).argsort()] for name, part in parts.items()
        }
        found[f"{split}.rest"] -= found[f"{split}.inputs"] @ found["o_proj"].T
        found[f"{split}.label"] = torch.tensor([list(WORDS).index(row["category"]) for _, row in encoded])
    return {name: tensor.detach() for name, tensor in found.items()}
