"""Fits a small network to a sine wave."""

import hydra
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, optimizer, width, dropout=0.0):
        super().__init__()
        self.optimizer = optimizer
        self.net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log(
            "val/loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), prog_bar=True, sync_dist=True
        )

    def configure_optimizers(self):
        return hydra.utils.instantiate(self.optimizer, params=self.parameters())


def loader(count, batch_size):
    x = torch.rand(count, 1) * 6 - 3
    return DataLoader(TensorDataset(x, x.sin()), batch_size=batch_size)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg: DictConfig):
    L.seed_everything(cfg.seed)
    trainer = L.Trainer(
        **cfg.trainer,
        logger=CSVLogger(cfg.output_dir),
        callbacks=[ModelCheckpoint(monitor="val/loss", filename="best")],
    )
    model = Regressor(cfg.optimizer, **cfg.model)
    trainer.fit(model, loader(512, cfg.batch_size), loader(128, cfg.batch_size))


if __name__ == "__main__":
    main()
