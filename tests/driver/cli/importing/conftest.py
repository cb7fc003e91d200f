from pathlib import Path
from typing import NamedTuple

import pytest

from paceline.storage.config import settings_from


class Imported(NamedTuple):
    flat: dict  # every setting, as `train` reads what was printed
    notes: str

    def differences(self, **expected):
        return {key: self.flat[key] for key in expected if self.flat[key] != expected[key]}


@pytest.fixture
def imported(command):
    def run(name, text, *options):
        Path(name).write_text(text)
        code, out, err = command("import", name, *options)
        assert code == 0, err
        Path("printed.yaml").write_text(out)
        return Imported(settings_from("printed.yaml").flat(), err)

    return run
