"""Slow input, in the stages that the user wrote."""

import pytest

PICTURES = """
    import numpy as np, torch
    from PIL import Image
    from torchvision import transforms as T
    class CFG:
        num_workers = 0
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype="uint8")
    Image.fromarray(noise).save("a.png")
    augment = T.Compose([T.ColorJitter(0.2, 0.2, 0.2), T.RandomCrop(8), T.ToTensor()])
    class Pictures(list):
        def __getitem__(self, index):
            return augment(Image.open("a.png").convert("RGB"))
    model = torch.nn.Linear(8, 1, bias=False)
    for batch in torch.utils.data.DataLoader(Pictures(range(160)), 4, num_workers=CFG.num_workers):
        model(batch).sum().backward()
        model.weight.data -= 0.001
"""


def test_a_transform_before_the_crop_is_named_at_its_line(shell):
    finding = shell.script(PICTURES, flags=["--save", "saved"]).report["findings"][0]
    shell.write("# The source has changed since.")
    assert shell.whyidle("explain", "saved", "-o", "report.json").report["findings"][0] == finding
    advice = " ".join(finding["advice"])
    assert finding["where"][0]["code"] == "T.ColorJitter(0.2, 0.2, 0.2)"
    assert "ColorJitter runs before RandomCrop" in advice and "CFG.num_workers = " in advice
    assert finding["evidence"]["decoding_share"] > 0.1 and "cache=true" in finding["fixes"]


@pytest.mark.parametrize("other", ["T.Normalize(0.5, 0.5)", "T.RandomHorizontalFlip()"])
def test_samples_are_to_be_built_once_only_if_no_transform_is_random(shell, other):
    source = f"""
        import torch
        from PIL import Image
        from torchvision import transforms as T
        convert = T.Compose([T.ToTensor(), {other}])
        class Digits(list):
            def __getitem__(self, index):
                return convert(Image.new("L", (28, 28)))
        model = torch.nn.Linear(28, 1, bias=False)
        for batch in torch.utils.data.DataLoader(Digits(range(12000)), 300):
            model(batch).sum().backward()
            model.weight.data -= 0.001
    """
    advice = " ".join(shell.script(source).report["findings"][0]["advice"])
    assert ("3 kB each, build them once: pass [dataset[i]" in advice) == ("Random" not in other)
