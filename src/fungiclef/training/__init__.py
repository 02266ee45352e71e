"""Fine-tuning and probe fitting. Start reading at `run.run_training`, then `trainer.Trainer`."""
