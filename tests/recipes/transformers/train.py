"""Classifies sentences with a small BERT that is trained from scratch."""

import csv
from dataclasses import dataclass
from pathlib import Path

from transformers import (
    BertConfig,
    BertForSequenceClassification,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


@dataclass
class DataArguments:
    train_file: str
    validation_file: str
    hidden_size: int = 16


def rows(path):
    with Path(path).open(newline="") as file:
        return [
            {"input_ids": list(row["text"].ljust(24)[:24].encode()), "labels": int(row["label"])}
            for row in csv.DictReader(file)
        ]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    data_args, training_args = HfArgumentParser(
        (DataArguments, TrainingArguments)
    ).parse_args_into_dataclasses()
    set_seed(training_args.seed)
    size = data_args.hidden_size
    config = BertConfig(
        vocab_size=256,
        hidden_size=size,
        intermediate_size=2 * size,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    trainer = Trainer(
        model=BertForSequenceClassification(config),
        args=training_args,
        train_dataset=rows(data_args.train_file),
        eval_dataset=rows(data_args.validation_file),
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
