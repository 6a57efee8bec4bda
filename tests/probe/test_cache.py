"""The decoders' cache gives the very same answers, and is shared by a job's processes."""

import hashlib
import sys
import threading
from types import SimpleNamespace

import pytest

from whyidle.collect.cache import CacheWatch
from whyidle.probe.core.clock import now_ns
from whyidle.probe.fixes import shared_store
from whyidle.probe.fixes.shared_store import FILLING, OFF, ON, RELEASED, SharedStore

ANSWERS = """
    import io, os, pickle, sys
    import cv2, numpy as np, soundfile, torch, torchvision
    from cv2 import imread
    from PIL import Image, PngImagePlugin
    noise = np.random.default_rng(0).integers(256, size=(300, 200, 4), dtype="uint8")
    text = PngImagePlugin.PngInfo()
    text.add_text("label", "7")
    for mode in ("L", "RGB", "RGBA", "P", "1"):
        Image.fromarray(noise).convert(mode).save(f"{mode}.png", pnginfo=text)
    for mode in ("L", "RGB", "CMYK"):
        Image.fromarray(noise[..., :3]).convert(mode).save(f"{mode}.jpg", progressive=mode == "L")
    open("cut.jpg", "wb").write(open("RGB.jpg", "rb").read()[:9000])
    soundfile.write("a.flac", noise[:, :2, 0] / 256, 8000)

    def facts(value):
        if isinstance(value, Image.Image):
            file, pixels = value.fp, value.convert("RGBA").tobytes()
            seen = value.mode, value.size, value.info, pixels, value.tobytes(), file.closed
            value.paste(0, (0, 0, 9, 9))  # The next caller must not see this.
            return seen, value.tobytes(), len(value.__arrow_c_array__())
        if isinstance(value, tuple):
            return [*map(facts, value)]
        if torch.is_tensor(value):
            return value.stride(), value.untyped_storage().resizable(), facts(value.numpy())
        if not isinstance(value, np.ndarray):
            return value
        seen = value.shape, value.strides, value.dtype, value.tobytes()
        value[...] = 0  # The next caller must not see this.
        return seen

    def drafted(name):
        picture = Image.open(name)
        picture.draft("L", (50, 50))
        return picture

    def answers():
        found = []
        for name in sorted(n for n in os.listdir() if n.endswith((".png", ".jpg", ".flac"))):
            content = lambda: open(name, "rb").read()
            for decode in (
                Image.open, drafted, lambda n: Image.open(io.BytesIO(content())),
                imread, lambda n: cv2.imread(n, 0),
                lambda n: cv2.imdecode(np.fromfile(n, "uint8"), 1),
                torchvision.io.read_image, lambda n: torchvision.io.decode_image(n, mode="GRAY"),
                soundfile.read, lambda n: soundfile.read(n, dtype="int16"),
            ):
                try:
                    found.append(facts(decode(name)))
                except Exception as error:
                    found.append(type(error))
        return found

    plain = answers()
    import whyidle.feed
    from whyidle.probe.fixes.shared_store import SharedStore
    whyidle.feed.cache_decoding()
    store = SharedStore.open(os.environ["WHYIDLE_CACHE"])
    assert answers() == plain
    entries, repeats = store.tally.entries, store.repeats()
    assert answers() == plain and store.tally.entries == entries
    print(entries, store.repeats() - repeats)
    assert pickle.loads(pickle.dumps(torchvision.io.decode_image)).__name__ == "decode_image"

    status = os.stat("L.png")
    Image.fromarray(255 - noise).convert("L").save("L.png", pnginfo=text)
    os.utime("L.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Image.open("L.png").tobytes() == Image.fromarray(255 - noise).convert("L").tobytes()
"""
TRAINING = """
    import hashlib, sys, numpy as np, torch
    from PIL import Image
    torch.manual_seed(0)
    def paint(number, seed):
        noise = np.random.default_rng(seed).integers(256, size=(60, 80, 3), dtype="uint8")
        Image.fromarray(noise).resize((640, 480)).save(f"{number}.png", compress_level=1)
    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return COUNT
        def __getitem__(self, index):
            left = int(torch.randint(600, ()))
            crop = Image.open(f"{index}.png").crop((left, 0, left + 8, 8))
            return torch.tensor(np.array(crop)).flatten() / 255
    if __name__ == "__main__":
        for number in range(COUNT):
            paint(number, number)
        model = torch.nn.Linear(192, 1)
        loader = torch.utils.data.DataLoader(Pictures(), 2, True, num_workers=WORKERS)
        for epoch in range(EPOCHS):
            for batch in loader:
                model.zero_grad()
                model(batch).square().mean().backward()
                model.weight.data -= 0.001 * model.weight.grad
            paint(0, 1000 + epoch)
        print(hashlib.md5(model.weight.detach().numpy().tobytes()).hexdigest())
"""


@pytest.mark.cold
def test_every_decoder_answers_as_it_would(shell):
    done = shell.execute(sys.executable, shell.write(ANSWERS))
    assert done.code == 0, done.stderr
    entries, repeats = map(int, done.stdout.split())
    assert 40 < entries <= repeats


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_store, "available_bytes", lambda: free[0])
    monkeypatch.setattr(shared_store, "LOOK_EVERY_S", 0)
    free = [10000]
    made = SharedStore.create(str(tmp_path / "link"))
    made.set_state(ON)
    made.free = free
    yield made
    made.close()


def key(number):
    return hashlib.sha1(bytes([number])).digest()


def content_of(store, number):
    found = store.find(key(number))
    return found and found.read()


def test_it_fills_its_share_and_never_evicts(store):
    for number in range(10):
        store.put(key(number), [bytes([number]) * 1000], now_ns() - 10**9)
    for number, content in ((0, bytes(1000)), (3, b"\3" * 1000), (4, None)):
        assert content_of(store, number) == content
    assert not store.has_room() and store.tally.capacity == 4
    assert store.tally.storing_ns // 10**9 == 4


def test_it_gives_way_for_good(store):
    store.put(key(0), [b"kept"], 0)
    store.free[0] = 3000
    assert not store.has_room() and content_of(store, 0) == b"kept"
    found = store.find(key(0))
    store.free[0] = 1000
    store.give_way(threading.Event())
    store.set_state(ON), store.put(key(1), [b"late"], 0)
    assert (store.state, store.find(key(0)), store.find(key(1))) == (RELEASED, None, None)
    with pytest.raises(OSError):
        found.read()


def test_the_less_memory_is_left_the_sooner_it_is_read_again(store, monkeypatch):
    """However fast a job allocates, it then cannot use up what is left between two readings."""
    monkeypatch.setattr(shared_store, "LOOK_EVERY_S", 0.5)
    store.free[0], waits_s = 6 * 10**9, []

    def allocate_for(seconds):
        waits_s.append(seconds)
        store.free[0] = max(store.free[0] - round(seconds * 10**10), 0)

    store.give_way(SimpleNamespace(wait=allocate_for))
    assert store.state == RELEASED and waits_s[0] > 0.2 and max(waits_s[-3:]) < 0.005


def test_a_stale_link_never_leads_to_another_file(tmp_path):
    with open(tmp_path / "precious", "w") as file:
        (tmp_path / "link").symlink_to(f"/proc/self/fd/{file.fileno()}")
        assert SharedStore.open(str(tmp_path / "link")) is None


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_default_auto_keeps_it_and_the_weights_are_the_same(shell, workers):
    job = shell.write(f"COUNT, EPOCHS, WORKERS = 200, 12, {workers}", TRAINING)
    plain, auto = shell.execute(sys.executable, job), shell.python(job, flags=["--auto"])
    assert auto.stdout == plain.stdout and auto.report["best"], auto.stderr
    assert (auto.report["best"]["fixes"], auto.report["best"]["risk"]) == (["cache=true"], "exact")
    assert "decoding" in auto.report["findings"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "is_kept"), [(50, True), (1, False)])
def test_tune_judges_it_by_the_second_epoch_without_reaching_it(shell, epochs, is_kept):
    larger = TRAINING.replace("return COUNT", "return 10**4").replace("{index}", "{index % 400}")
    job = shell.write(f"COUNT, EPOCHS, WORKERS = 400, {epochs}, 0", larger)
    flags = ["--try", "cache=true", "--allow", "exact", "--budget", "60s", "-o", "report.json"]
    done = shell.whyidle("tune", *flags, "--", sys.executable, job)
    (trial,) = done.report["trials"]
    assert trial["speedup"] > 2 and bool(done.report["best"]) == is_kept, done.stdout
    assert done.report["confirmed"] if is_kept else "too short" in trial["reason"]


def test_filling_before_the_diagnosis_stops_at_its_cost(tmp_path):
    watch = CacheWatch(tmp_path)
    for number, state in enumerate([FILLING, FILLING, OFF]):
        watch.fill_for(15)
        assert watch.store.state == state
        watch.store.put(key(number), [b"picture"], now_ns() - 10 * 10**9)
    watch.close()
