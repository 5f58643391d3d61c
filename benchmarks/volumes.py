"""Detection of corrupted hippocampus MRI volumes with a 3-D U-Net, compared with an intensity-histogram baseline."""

from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.covariance import LedoitWolf
from torch import Tensor, nn

import demur
from benchmarks.common import DataDirectory, print_table
from demur.decision.conformal import ConformalPValues
from demur.metrics import auroc
from demur.utils.console import format_percent

# MONAI 1.6 applies this decorator on import, and torch 2.16 has removed it. The U-Net does not use it.
vars(torch.jit).setdefault("interface", lambda cls: cls)

from monai.losses import DiceCELoss  # noqa: E402
from monai.networks.nets import UNet  # noqa: E402
from monai.transforms import NormalizeIntensity, ResizeWithPadOrCrop  # noqa: E402

VOLUME_SHAPE = (32, 48, 32)
HISTOGRAM_BINS = 32
FALSE_ALARM_RATE = 0.05
RELATIVE_DICE_LOSS = 0.2
# Maps (N, 1, X, Y, Z) volumes, their masks and a severity to the corrupted volumes and their masks.
type Corruption = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


def _read_volume(path: Path) -> Tensor:
    volume = torch.tensor(nibabel.load(path).get_fdata()).float()[None]
    return ResizeWithPadOrCrop(VOLUME_SHAPE, mode="edge")(volume).as_tensor()


def _normalize(volumes: Tensor) -> Tensor:
    """Standardize each volume, as a user's data loader would after the corruption."""
    return torch.stack([NormalizeIntensity()(volume).as_tensor() for volume in volumes])


def _add_noise(volumes: Tensor, masks: Tensor, severity: float) -> tuple[Tensor, Tensor]:
    return volumes + severity * volumes.std((1, 2, 3, 4), keepdim=True) * torch.randn_like(volumes), masks


def _apply_bias_field(volumes: Tensor, masks: Tensor, severity: float) -> tuple[Tensor, Tensor]:
    field = F.interpolate(torch.randn(len(volumes), 1, 3, 3, 3), VOLUME_SHAPE, mode="trilinear", align_corners=True)
    return volumes * (severity * _normalize(field)).exp(), masks


def _drop_slices(volumes: Tensor, masks: Tensor, severity: float) -> tuple[Tensor, Tensor]:
    """Zero a random fraction `severity` of the coronal slices."""
    is_dropped = torch.rand(len(volumes), 1, 1, VOLUME_SHAPE[1], 1).argsort(3) < round(severity * VOLUME_SHAPE[1])
    return volumes * ~is_dropped, masks


def _swap_axes(volumes: Tensor, masks: Tensor, severity: float) -> tuple[Tensor, Tensor]:
    """Swap the two axes of equal length, so that the shape does not reveal the corruption."""
    return volumes.transpose(2, 4), masks.transpose(2, 4)


CORRUPTIONS: dict[str, tuple[Corruption, np.ndarray]] = {
    "noise": (_add_noise, 0.1 * 1.2 ** np.arange(20)),
    "bias field": (_apply_bias_field, 0.05 * 1.2 ** np.arange(20)),
    "missing slices": (_drop_slices, np.arange(1, 30) / VOLUME_SHAPE[1]),
    "swapped axes": (_swap_axes, np.ones(1)),
}


def _train_unet(volumes: Tensor, masks: Tensor, epochs: int) -> nn.Module:
    unet = UNet(3, 1, 3, (8, 16, 32, 64), (2, 2, 2), num_res_units=2)
    loss, optimizer = DiceCELoss(to_onehot_y=True, softmax=True), torch.optim.Adam(unet.parameters(), 0.005)
    for _ in range(epochs):
        for batch in torch.randperm(len(volumes)).split(3):
            optimizer.zero_grad()
            loss(unet(volumes[batch]), masks[batch]).backward()
            optimizer.step()
    return unet.eval()


@torch.no_grad()
def _compute_dice(unet: nn.Module, volumes: Tensor, masks: Tensor) -> float:
    """Return the mean Dice score over the volumes and the two foreground classes."""
    predicted, target = (
        F.one_hot(labels.long().flatten(1), 3)[..., 1:] for labels in (unet(_normalize(volumes)).argmax(1), masks)
    )
    return float((2 * (predicted * target).sum(1) / (predicted + target).sum(1)).mean())


def _compute_histograms(volumes: Tensor) -> np.ndarray:
    return np.array([np.histogram(volume.clamp(-4, 4), HISTOGRAM_BINS, (-4, 4), density=True)[0] for volume in volumes])


def run_volumes(
    data: DataDirectory, seed: int = 0, epochs: int = 50, split_sizes: tuple[int, int, int] = (45, 25, 30)
) -> None:
    """Train a U-Net, and count the corrupted volumes that its guard defers.

    SPLIT_SIZES are the numbers of training, calibration and test volumes. Each corruption has the lowest severity that
    costs a fifth of the Dice score, independently of the guard. The baseline is the Mahalanobis distance of a volume's
    intensity histogram (Frolova et al., 2022).
    """
    torch.manual_seed(seed)
    root = data / "hippocampus"
    paths = np.random.default_rng(seed).permutation(sorted((root / "images").glob("*.nii.gz")))[: sum(split_sizes)]
    (training, calibration, test), (training_masks, _, test_masks) = (
        torch.stack([_read_volume(root / name / path.name) for path in paths]).split(split_sizes)
        for name in ("images", "labels")
    )
    training, calibration = _normalize(training), _normalize(calibration)
    unet = _train_unet(training, training_masks, epochs)
    samples = [{"image": image, "label": mask} for image, mask in zip(training, training_masks, strict=True)]
    guard = demur.fit(samples, model=unet, calibrate_on=calibration, false_alarm=FALSE_ALARM_RATE)
    baseline = LedoitWolf().fit(_compute_histograms(training))
    conformal = ConformalPValues.from_scores(baseline.mahalanobis(_compute_histograms(calibration)))

    def score_volumes(raw_volumes: Tensor) -> list[tuple[np.ndarray, float]]:
        """Return the scores and the deferral rate of the guard, then those of the baseline."""
        volumes = _normalize(raw_volumes)
        table, distances = guard.score(volumes), baseline.mahalanobis(_compute_histograms(volumes))
        baseline_rate = np.mean(conformal.compute_p_values(distances) <= FALSE_ALARM_RATE)
        return [(table["score"], np.mean(table["decision"] == "defer")), (distances, baseline_rate)]

    clean_results, clean_dice = score_volumes(test), _compute_dice(unet, test, test_masks)
    rows = [["Corruption", "Severity", "Dice", "demur defers", "AUROC", "Histogram defers", "AUROC"]]
    clean_cells = [cell for _, rate in clean_results for cell in (format_percent(rate), "")]
    rows.append(["none", "", format_percent(clean_dice), *clean_cells])
    for name, (corrupt, severities) in CORRUPTIONS.items():
        for severity in severities:
            corrupted, masks = corrupt(test, test_masks, severity)
            if (dice := _compute_dice(unet, corrupted, masks)) <= (1 - RELATIVE_DICE_LOSS) * clean_dice:
                break
        rows.append([name, f"{severity:.2f}", format_percent(dice)])
        for (id_scores, _), (scores, rate) in zip(clean_results, score_volumes(corrupted), strict=True):
            rows[-1] += [format_percent(rate), format_percent(auroc(id_scores, scores))]
    print_table("Corrupted volumes, in percent", rows)
