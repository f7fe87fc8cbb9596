"""The notes that results carry: one table from a note's code to its template. Results store the formatted text."""

TEMPLATES = frozendict(
    # How a log was read
    output_file_skipped="{path} is skipped, since adreplay wrote it.",
    relative_times=(
        "Times are too small to count from 1970. As read, the log lasts {duration}; "
        "if that is wrong, give their unit with --time-format."
    ),
    text_among_numbers=(
        "{name} has text among its fractions, so it is read as categories. "
        "If it holds numbers, --numeric {name} shows where the text is."
    ),
    feature_missing_from_file="{name} counts as missing in the files that lack it, such as {file}.",
    shared_impression_ids=(
        "{count:,} impressions have the same {columns} as one with another user, ad or slot. "
        "Each counts as an impression of its own."
    ),
    times_too_coarse="The impressions' times are too coarse to measure delays from, so those are assumed.",
    # A log's contents
    span_without_clicks="Impressions from {start}Z to {end}Z are left out, since no clicks were logged for them.",
    span_cut_at_export=(
        "Impressions from {start}Z to {end}Z are left out, since the export ended before their clicks could arrive "
        "(the slowest are missing from the rest too)."
    ),
    uncovered_total="In all, {count:,} are left out; --span all keeps them.",
    identical_times="Every impression has the same time, so nothing can be learned from one before another.",
    rounded_times=(
        "Times are whole {unit}. Ads with the same timestamp cannot affect each other, so a window or cadence below "
        "{step} changes little, and with a shorter --session-gap no session spans two timestamps."
    ),
    outlier_time=(
        "An impression at {time} lies far from the rest, and may be an outlier. "
        "It is kept; durations that count from the first impression include the gap."
    ),
    log_without_users="The log names no users, so there is no feedback to use. Name them with --column user_id=NAME.",
    anonymous_impressions="{amount} of the impressions have no user.",
    placeholder_user_ids="{amount} of the impressions have no user, counting those whose id is {user_ids}.",
    dominant_user=(
        "The user {user_id} has {share:.0%} of the impressions. If that id means anonymous, give --no-user {user_id}"
    ),
    other_events_skipped="Other events are skipped: {events}.",
    orphan_clicks=(
        "{orphan_count:,} clicks match no impression, and only {click_count:,} impressions are clicked. "
        "Check that both cover the same period and spell their ids alike."
    ),
    # A log's features
    integers_read_as_numeric="Integers in {names} are read as numeric features; --categorical undoes that.",
    value_leaks="The value counts as revenue, but no policy sees it: {evidence}.",
    leaks_not_checked="The log has too few clicks to check whether a feature leaks the label.",
    # A run
    pacer_missed="The pacer missed its target, as it can on a small log or with coarse times: {misses}.",
    pacer_missed_arm="{arm} showed {shown_share:.1%} of the ads, not {target_share:.1%}",
    unused_score_columns=(
        "A column of scores is a feature only of the arms that name it, so {columns} went to no model."
    ),
    empty_warmup="The warm-up is empty, so models start untrained, and a frozen one gives every ad the same score.",
    trees_learn_at_retrains=(
        "Trees learn only at a retrain, so publishing, the joiner and its faults do not change the scores of {arms}."
    ),
    no_learning_arm="A fault affects only arms that keep learning, and this run has none.",
    pacing_hides_collapse=(
        "Pacing hides what a collapsed model does to delivery: a pacer only ranks ads, so it shows as many as "
        "ever. Use --min-score to see the effect of a fixed floor."
    ),
    guard_with_zero_window="With a window of 0, almost no click reaches training, so the guard has nothing to watch.",
    # A comparison of two arms
    no_interval="The clicks come from too few users to give an interval.",
    different_impressions="The two were scored on different impressions, so part of any change is the traffic's.",
    too_few_clicks="Too few clicks to compare: {click_count} after warm-up, where at least {min_clicks} are needed.",
    different_volumes="Volumes differ by {shown_change}, and showing fewer ads raises CTR by itself.",
    # The verdict on a fault
    fault_inactive="The fault never struck within this log.",
    no_wrong_labels="It made no label wrong, so there was nothing for a guard to detect.",
    guard_off="The guard was off.",
    fault_detected="The guard caught it after {delay}.",
    episodes_detected="The guard caught {detected_count} of {episode_count} episodes, after {delay} on average.",
    too_few_wrong_labels="It was too small to detect: the guard cannot tell about {wrong_labels} from chance.",
    within_drift="The guard did not detect it: the click rate moved by less than the guard allows for normal drift.",
    # An analysis of `inspect`
    analysis_without_users="The log names no users.",
    analysis_without_ad_types="The log has no ad types. Name them with --column ad_type=NAME.",
    no_ad_after_click="No ad follows a click, or the end of its dwell, within a session.",
    dwell_until_next_ad="With no dwell column, dwell is the time from a click to the user's next ad.",
    # A sweep. `name` is the varied setting, as the user wrote it.
    cadence_exceeds_log="{name}={value} is longer than the {scored_duration} that are scored, so it acts as never.",
    masked_by_retrains=(
        "A retrain every {retrain_every} hides {name}={values}: it refreshes the model that often anyway. "
        "To see what publishing alone is worth, use --retrain-every never."
    ),
    masked_by_window=(
        "A window of {window} hides the difference between {name}={values}: "
        "a label waits far longer in the joiner than for a publish."
    ),
    false_alarms=(
        "The guard stopped training with no fault to explain it at {runs}. The labels that it "
        "discarded count against those runs. Use --guard off to leave it out."
    ),
    setting_without_effect="{name} changed no score and no decision of the {arm} arm{cause}.",
    # The gate's failures. `name` is arm.metric.
    regressed="{name} went from {baseline} to {value}, which is worse by more than the {tolerance} allowed.",
    above_limit="{name} is {value}, above its limit of {limit}.",
    below_limit="{name} is {value}, below its limit of {limit}.",
    null_in_baseline="{name} has no value in the baseline.",
    null_in_run="{name} has no value in this run.",
    log_differs=(
        "This log differs from the one that {path} was made from. {difference} Give the same log with the same log "
        "flags, or make a new baseline with --update."
    ),
    log_count_differs="It has {count:,} {name}, not {baseline_count:,}.",
    log_delays_differ="Its click delays are {delays}, not {baseline_delays}.",
    log_values_differ="It has as many impressions, clicks and users, but some values differ.",
    arm_did_not_run="The {arm} arm is in the baseline, but did not run.",
    scored_count_differs=(
        "This run scored {count:,} impressions and the baseline {baseline_count:,}, so their metrics cannot be "
        "compared. Use the baseline's --warmup, or make a new baseline with --update."
    ),
    unused_limit="{metric} has a limit, but no arm has that metric.",
    # The gate's other notes
    settings_changed="Changed from the baseline: {changes}.",
    versions_changed="Versions differ from the baseline's: {changes}.",
    features_added="This run has {features}, and the baseline does not.",
    features_removed="The baseline has {features}, and this run does not.",
    features_retyped="One of the two logs reads {features} as numbers, and the other as categories.",
    rows_not_compared="As their columns differ, the logs were matched only by their counts.",
    arms_not_in_baseline="The baseline has no figures for {arms}. Add them with --update.",
    few_clicks_to_gate="One arm has only {clicks}, so a harmless change can fail. Use a larger log.",
    delays_assumed="The log has no click times, so delays are assumed: {click_delay}.",
)


def format_note(code: str, /, **values: object) -> str:
    """Fill the template of `code` with `values`. Format lists, durations and changes with `replay.formats`."""
    return TEMPLATES[code].format(**values)
