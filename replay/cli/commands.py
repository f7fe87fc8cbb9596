"""The Typer application and its commands, in the order in which `--help` lists them."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import replay
from replay.cli.flags import (
    Flags,
    add_flag_groups,
    define_log_flags,
    define_setting_flags,
    load_scenario,
    load_settings,
    make_flag,
    open_log,
    parse_mapping,
)
from replay.files import validate_output_paths
from replay.scenario import Scenario
from replay.version import VERSION
from simulator.errors import InputError
from simulator.users.world import World
lazy from replay.api.report import OUTPUT_FILE_NAMES, ReportMixin
lazy from replay.experiments.generate import generate_file
lazy from replay.experiments.sweep.combinations import find_first_rule, merge_grid
lazy from replay.logs import prepare
lazy from replay.output.progress import show_progress
lazy from replay.output.sweep.page import describe_failures

app = typer.Typer(
    help="Replay ad logs to learn what a waiting window, an update cadence or an ad-load policy would cost.",
    epilog="Start with: adreplay generate --rows 100000 --out ads.csv && adreplay replay --log ads.csv",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_LOG_FLAGS = define_log_flags()
_SCENARIO_FLAGS = define_setting_flags(Scenario)
_WORLD_FLAGS = define_setting_flags(World)

JsonFlag = Annotated[bool, make_flag("Output", "--json", " ", "Print the result as JSON, and nothing else.")]
_OUT_HELP = "Write result.json, timeline.csv and report.html here."
OutDirectoryFlag = Annotated[Path | None, make_flag("Output", "--out", "DIR", _OUT_HELP)]
OutFileFlag = Annotated[Path, make_flag("Output", "--out", "FILE", "The file to write.")]
PredictionsFlag = Annotated[Path | None, make_flag("Output", "--predictions", "FILE", "Every score, as Parquet.")]
ForceFlag = Annotated[bool, make_flag("Output", "--force", " ", "Replace the file if it exists.")]
ConfigFlag = Annotated[Path | None, make_flag("Run", "--config", "FILE", "Settings in TOML; flags win over it.")]
RowsFlag = Annotated[int, make_flag("World", "--rows", "N", "How many ad opportunities.", min=1)]


def _register(example: str, panel: str = "Experiments", **groups: Flags) -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a function `run_NAME` as the command NAME, with the flags of `groups`."""

    def decorate(function: Callable[..., None]) -> None:
        name = function.__name__.removeprefix("run_")
        epilog = f"Example: adreplay {name} {example}"
        command = add_flag_groups(function, groups)
        app.command(name, help=function.__doc__, epilog=epilog, rich_help_panel=panel)(command)

    return decorate


def _get_output_paths(output_directory: Path | None) -> list[Path]:
    return [output_directory / name for name in OUTPUT_FILE_NAMES] if output_directory else []


def _emit_result(result: ReportMixin, output_directory: Path | None, as_json: bool) -> None:
    """Save the result and print it. Neither is lost if the other fails."""
    try:
        if output_directory:
            result.save(output_directory, shlex.join(["adreplay", *sys.argv[1:]]))
            print(f"Wrote {output_directory / 'report.html'}", file=sys.stderr)
    finally:
        if as_json:
            sys.stdout.buffer.write(result.to_json().encode())
        else:
            result.show(Console(highlight=False))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"adreplay {VERSION}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, metavar=" ", help="Print the version.")


@app.callback()
def handle_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    pass


@_register("--log ads.csv --window 5m --out out/", source=_LOG_FLAGS, settings=_SCENARIO_FLAGS)
def run_replay(
    source: Flags,
    settings: Flags,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
    out: OutDirectoryFlag = None,
    predictions: PredictionsFlag = None,
) -> None:
    """Replay a log and compare the arms."""
    scenario = load_scenario(config, settings)
    with show_progress("Replaying") as progress:
        log = open_log(source, predictions, *_get_output_paths(out))
        result = replay.run(log, scenario, predictions=predictions, progress=progress)
    _emit_result(result, out, as_json)


_VARY_HELP = "Values to try. May be given again."
_MARGIN_HELP = "How much worse than the best is good enough."
_WORKERS_HELP = "Processes; all cores by default."
_OBJECTIVE_HELP = "What to rank by: ne, revenue, clicks or ctr. By default NE for models, and revenue for policies."
_MAX_LOSS_HELP = "Choose the run that shows the fewest ads and loses at most this much of the objective, such as 1%."


@_register("--log ads.csv --vary publish-every=1m,1h,1d", source=_LOG_FLAGS, settings=_SCENARIO_FLAGS)
def run_sweep(
    source: Flags,
    settings: Flags,
    vary: Annotated[list[str] | None, make_flag("Sweep", "--vary", "NAME=A,B,C", _VARY_HELP)] = None,
    margin: Annotated[str, make_flag("Sweep", "--margin", "SHARE", _MARGIN_HELP, show_default=True)] = "0.1%",
    objective: Annotated[str | None, make_flag("Sweep", "--objective", "NAME", _OBJECTIVE_HELP)] = None,
    max_loss: Annotated[str | None, make_flag("Sweep", "--max-loss", "SHARE", _MAX_LOSS_HELP)] = None,
    workers: Annotated[int | None, make_flag("Sweep", "--workers", "N", _WORKERS_HELP, min=1)] = None,
    cluster: Annotated[str | None, make_flag("Sweep", "--cluster", "ADDRESS", "A Dask scheduler to run on.")] = None,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
    out: OutDirectoryFlag = None,
) -> None:
    """Replay a log once for each combination of settings, and name the one to choose."""
    base_settings, config_grid = load_settings(config, settings)
    grid = merge_grid(config_grid, parse_mapping("--vary", "NAME=A,B,C", vary or []), pinned=settings)
    if rule := find_first_rule(base_settings.get("policy", "threshold"), grid):
        base_settings, _ = load_settings(config, settings | {"policy": rule})  # as for a single replay of that rule
    scenario = Scenario(**base_settings)
    with show_progress("Sweeping") as progress:
        log = open_log(source, *_get_output_paths(out))
        result = replay.sweep(
            log,
            grid,
            scenario,
            margin=margin,
            objective=objective,
            max_loss=max_loss,
            workers=workers,
            cluster=cluster,
            out=out,
            progress=progress,
        )
    _emit_result(result, out, as_json)
    if result.failures:
        raise InputError(describe_failures(result))


@_register("--log ads.csv --baseline baseline.json", source=_LOG_FLAGS, settings=_SCENARIO_FLAGS)
def run_check(
    source: Flags,
    settings: Flags,
    baseline: Annotated[Path, make_flag("Gate", "--baseline", "FILE", "The metrics to hold the run to.")],
    update: Annotated[bool, make_flag("Gate", "--update", " ", "Write the baseline instead of checking.")] = False,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
    junit: Annotated[Path | None, make_flag("Output", "--junit", "FILE", "Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, make_flag("Output", "--markdown", "FILE", "Write a Markdown summary.")] = None,
) -> None:
    """Fail, with exit status 1, if online metrics have regressed from a baseline.

    Settings that are not given are the baseline's.
    """
    changes = load_settings(config, settings)[0]
    with show_progress("Checking") as progress:
        log = open_log(source, baseline, junit, markdown)
        verdict = replay.check(log, baseline, changes, update=update, junit=junit, markdown=markdown, progress=progress)
    _emit_result(verdict, None, as_json)
    raise typer.Exit(0 if verdict.passed else 1)


_BACKTEST_EXAMPLE = "--log test.csv --bucket bucket --control A --treatment B --policy backoff:after=3,rest=20m"
_SHARE_HELP = "The share of the two buckets' users that were meant to get the treatment."


@_register(_BACKTEST_EXAMPLE, source=_LOG_FLAGS, settings=_SCENARIO_FLAGS)
def run_backtest(
    source: Flags,
    settings: Flags,
    bucket: Annotated[str, make_flag("Test", "--bucket", "COLUMN", "The column that names each user's bucket.")],
    control: Annotated[str, make_flag("Test", "--control", "VALUE", "The bucket that was served as before.")],
    treatment: Annotated[str, make_flag("Test", "--treatment", "VALUE", "The bucket that got the policy.")],
    treatment_share: Annotated[
        float, make_flag("Test", "--treatment-share", "SHARE", _SHARE_HELP, show_default=True)
    ] = 0.5,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
    out: OutDirectoryFlag = None,
) -> None:
    """Check replay against a real A/B test.

    Replays the control under the treatment's policy, and compares that prediction with what the treatment did.
    """
    scenario = load_scenario(config, settings)
    with show_progress("Backtesting") as progress:
        log = open_log(source, *_get_output_paths(out))
        result = replay.backtest(
            log,
            scenario,
            bucket=bucket,
            control=control,
            treatment=treatment,
            treatment_share=treatment_share,
            progress=progress,
        )
    _emit_result(result, out, as_json)


@_register(
    "--rows 200000 --fatigue 0.7", world=_WORLD_FLAGS, settings=define_setting_flags(Scenario, without="features")
)
def run_simulate(
    world: Flags,
    settings: Flags,
    rows: RowsFlag,
    config: ConfigFlag = None,
    as_json: JsonFlag = False,
    out: OutDirectoryFlag = None,
) -> None:
    """Run the arms against synthetic users who react to what they are shown."""
    scenario = load_scenario(config, settings)
    validate_output_paths(_get_output_paths(out), [])
    with show_progress("Simulating") as progress:
        result = replay.simulate(rows, scenario, progress=progress, **world)
    _emit_result(result, out, as_json)


@_register("--log ads.csv", "Logs", source=_LOG_FLAGS, settings=define_setting_flags(Scenario, "seed", "session_gap"))
def run_inspect(
    source: Flags,
    settings: Flags,
    as_json: JsonFlag = False,
    out: Annotated[Path | None, make_flag("Output", "--out", "DIR", "Write result.json and report.html here.")] = None,
) -> None:
    """Show how a log is read, its quirks, its click delays and its users' behaviour."""
    scenario = Scenario(**settings)
    with show_progress("Reading"):
        result = replay.inspect(open_log(source, *_get_output_paths(out), strict=False), scenario)
    _emit_result(result, out, as_json)


@_register("--log 'logs/*.csv.gz' --clicks clicks.csv --out ads.parquet", "Logs", source=_LOG_FLAGS)
def run_prepare(source: Flags, out: OutFileFlag) -> None:
    """Write a log joined and sorted, as the Parquet that --log reads fastest."""
    with show_progress("Preparing"):
        log = open_log(source, out)
        prepare(log, out)
    print(f"Wrote {log.summary.impressions:,} impressions to {out}", file=sys.stderr)


@_register("--rows 100000 --out ads.csv", "Logs", world=_WORLD_FLAGS, settings=define_setting_flags(Scenario, "seed"))
def run_generate(world: Flags, settings: Flags, rows: RowsFlag, out: OutFileFlag, force: ForceFlag = False) -> None:
    """Write a synthetic log, as .csv, .csv.gz or .parquet."""
    with show_progress("Generating"):
        generate_file(out, rows, Scenario(**settings).seed, force=force, **World(**world).model_dump())
    print(f"Wrote {rows:,} impressions to {out}", file=sys.stderr)
