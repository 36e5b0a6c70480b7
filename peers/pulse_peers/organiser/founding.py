"""`init`: pin the model, sign the run spec, and lay out the run folder."""

import secrets
import shutil
from pathlib import Path

from pulse_peers.organiser.config import (
    TRAINERS,
    Config,
    count_slices,
    parse_verifiers,
    parse_voters,
    render,
    require_sliceable,
)
from pulse_peers.organiser.model import pin_adapter, pin_model
from pulse_peers.organiser.sources import pin_task
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models.adapters import is_adapter
from pulse_swarm.node.disk_needs import DISK_BYTES_PER_PARAMETER, VERIFIER_BYTES_PER_PARAMETER
from pulse_swarm.protocol.exchanges import PATCH_BYTES_PER_PARAMETER
from pulse_swarm.protocol.invites import Grant, Invite
from pulse_swarm.protocol.retention import About, Keeping, Kept, SignedKeeping
from pulse_swarm.protocol.spec import CODEC, Run, RunSpec, SignedSpec
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home, create_key
from pulse_swarm.storage.payloads import Store


def found_run(folder: Path, config: Config) -> Run:
    """The folder is left as it was found unless the run is founded whole."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(path.suffix != ".toml" for path in folder.iterdir())):
        raise PulseError(f"{folder} is not empty; name a new folder for a new run")
    config.check_tasks()  # a mistyped name fails before the model is fetched
    if not config.exchange_rules.has_outer_step and (config.verifiers or config.open):
        raise PulseError("no peer can verify a publisher's weights; remove verifiers and open")
    if config.open and not config.verifiers:
        raise PulseError("an open run needs verifiers, or strangers could outvote its trainers; name some")
    if TRAINERS in config.verifiers:
        require_sliceable(config)
    elif config.slices:
        raise PulseError('slices has no effect without verifiers = "trainers"; add that, or remove it')
    before = set(folder.iterdir()) if existed else set()
    try:
        home = Home(folder)
        with home.locked():
            return _found(home, config)
    except BaseException:
        for path in set(folder.iterdir()) - before if folder.is_dir() else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not existed and folder.is_dir():
            folder.rmdir()
        raise


def _found(home: Home, config: Config) -> Run:
    from pulse_swarm.loco import max_contribution_size

    voters = parse_voters(config.voters, home.identity().id)
    verifiers = parse_verifiers(config.verifiers, home.identity().id)
    store = Store(home.payloads)
    task, settings = None, config.settings()
    folder, adapted = Path(config.model).expanduser(), None
    if is_adapter(folder):
        model, adapted = pin_adapter(config, home, store)
    else:
        model, folder = pin_model(config, home, store)
    if config.has_data:
        task, name = pin_task(config, folder, store, home.path)
        settings = settings.model_copy(update={"task": name})
        if not config.sources:
            config = config.model_copy(update={"rewards": list(task.parts[0].rewards)})
    if config.exchange == "publish":
        largest = model.max_size(PATCH_BYTES_PER_PARAMETER)
    else:
        largest = max_contribution_size(model.parameters, model.tensors, config.exchange)
    owner = create_key(home.owner_key)
    spec = RunSpec(
        codec=CODEC,
        owner=owner.id,
        model=model,
        settings=settings,
        voters=voters,
        verifiers=verifiers,
        max_contribution=largest,
        task=task,
        adapts=adapted,
        slices=count_slices(config.slices, model) if TRAINERS in config.verifiers else 0,
    )
    run = Run.open(SignedSpec.by(owner, spec))
    History(home.log, run).close()
    # A trainer of a publish run can replace its weights outright, so its join.txt admits none.
    grant: Grant = "inference" if config.exchange == "publish" else "trainer"
    home.save("invite", Invite.issue(owner, run.id, secrets.token_bytes(16), grant, 0))
    about = About(**config.model_dump(include=set(About.model_fields)))
    if config.keep_every or about != About():
        rules = Keeping(number=1, every=config.keep_every, about=about)
        home.save(KEPT, Kept(signed=SignedKeeping.by(owner, run.id, rules)))
    if not (record := home.path / "run.toml").exists():
        write_atomically(record, render(config).encode())
    home.save("spec", run.signed)
    return run


def disk_needed(run: Run) -> int:
    each = DISK_BYTES_PER_PARAMETER + (
        VERIFIER_BYTES_PER_PARAMETER if run.spec.voters[0] in run.spec.verifiers else 0
    )
    return each * run.spec.model.parameters + sum(ref.size for ref in run.spec.files)
