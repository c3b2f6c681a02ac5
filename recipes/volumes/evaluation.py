"""Validation and testing on whole scans."""

from dataclasses import replace

from torch import nn

from recipes.volumes.config import Config
from recipes.volumes.data.cases import Cases
from recipes.volumes.data.nifti import Scan
from recipes.volumes.inference import Segmenter
from recipes.volumes.metrics import score_case
from recipes.volumes.visualization import prediction_image, pruning_image
from toolkit import Evaluation, Run, evaluating


def evaluate(model: nn.Module, cases: Cases, run: Run[Config], split: str) -> Evaluation:
    """Score each scan at its original resolution, and log images of the first under `split`."""
    config, records = run.config, {}
    with evaluating(model) as network:
        segmenter = Segmenter(network, config, replace(run.performance, compiles=False))
        structures = segmenter.targets.structures
        for (index,), (case,) in run.evaluation_batches(cases, collate=list):
            scan, truth = case.pair.open_scan(), Scan.open(case.pair.label).labels()
            predicted = segmenter.labels(scan, case.volume)
            scores = score_case(predicted, truth, scan.spacing, structures, config.key_labels)
            records[index] = {"name": case.pair.name, **scores}
            if index == 0:
                image = prediction_image(scan, truth, predicted, config)
                run.log_image(f"{split}/prediction", image)
                if config.model.is_sparse:
                    run.log_image(f"{split}/policy", pruning_image(network, case.volume, config))
    return Evaluation.gather(records)
