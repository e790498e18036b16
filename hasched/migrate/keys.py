"""What becomes of each of Slurm's keys. The tables in docs/operators/coming-from-slurm.md are written from these rows.

A row's advice is given for a setting that no translator has settled. A row without advice is of keys that the
translators carry over wherever they have any effect.
"""

from typing import NamedTuple

from hasched.migrate.notes import Fate, Setting
from hasched.model.errors import nearest


class Row(NamedTuple):
    keys: str
    ours: str = ""
    """Our keys, as a path of the config with `*` for a name."""
    advice: str = ""
    fate: Fate = Fate.LEFT_OUT
    same: str = ""
    """Values that ask for what hasched does anyway."""


def _lost(keys: str, advice: str, same: str = "") -> Row:
    return Row(keys, "", advice, Fate.LEFT_OUT, same)


def _idle(keys: str, advice: str) -> Row:
    return Row(keys, "", advice, Fate.NOT_NEEDED)


_NO = "no false 0"
_RULE = "enforce it with a submit rule (docs/programs/plugins.md)"
_DUMP = "import the accounts too, with --accounts"
_POOLS = "only nodes with State=CLOUD become a pool, and others stay on; for those, see docs/operators/pools.md"
_POWER = (
    Row("SuspendTime", "pools.*.idle_after", _POOLS, same="-1 none infinite"),
    Row("ResumeTimeout", "pools.*.join_timeout", _POOLS),
    _lost("SuspendTimeout", "a pool waits for its stop command instead; if that takes over 2m, set its stop_timeout"),
)
_OVERTIME = _lost("OverTimeLimit", "a job gets TERM at its limit; raise cluster.kill_grace, or the limits", "0")
_ROOT = _lost("DisableRootJobs", "root's jobs are refused, unless worker.toml has allow_root = true", "yes true 1")
_MEMORY = (
    Row("DefMemPerCPU", "queues.*.default_mem_per_cpu"),
    Row("DefMemPerGPU", "queues.*.default_mem_per_gpu"),
    Row("DefMemPerNode", "queues.*.default_mem_per_host"),
    Row("MaxMemPerCPU", "queues.*.max_mem_per_cpu"),
    Row("MaxMemPerNode", "queues.*.max_mem_per_host"),
    Row("DefCpuPerGPU", "queues.*.cpus_per_gpu"),
)
_PREEMPT_MODE = Row(
    "PreemptMode",
    "queues.*.preempt_mode",
    "it counts only where preempt/partition_prio gives it a preemptor; see a queue's preempts",
    same="off",
)

CLUSTER = (
    Row("ClusterName", "cluster.name"),
    Row("KillWait", "cluster.kill_grace"),
    Row("SlurmdTimeout", "cluster.lost_after"),
    Row("MaxArraySize", "cluster.max_array"),
    Row("PriorityType", "scheduler.picker"),
    Row("SchedulerType", "scheduler.backfill"),
    Row("PriorityDecayHalfLife", "scheduler.half_life"),
    Row("SelectTypeParameters", "scheduler.host_policy"),
    Row("Licenses", "resources.*.total"),
    Row("JobRequeue", "queues.*.default_on_lost"),
    *_MEMORY,
    Row(
        "PreemptType",
        "queues.*.preempts",
        "only queues preempt; give each such QoS a queue, and set priority and preempts there",
        same="preempt/none",
    ),
    _PREEMPT_MODE,
    Row("AccountingStorageEnforce", "queues.*.projects", f"nobody is kept out or limited; {_DUMP}", same="0 none"),
    Row("PriorityUsageResetPeriod", "budgets.*.period", "usage only decays; for a period, add a budget", same="none"),
    _lost(
        "PriorityWeightAge PriorityWeightAssoc PriorityWeightFairshare PriorityWeightJobSize PriorityWeightPartition "
        "PriorityWeightQOS PriorityWeightTRES PriorityFavorSmall PriorityFlags PriorityMaxAge PriorityParameters "
        "PrioritySiteFactorParameters PrioritySiteFactorPlugin FairShareDampeningFactor",
        "no factors are added up; compare the values of scheduler.picker with 'hasched sim'",
    ),
    _lost(
        "SelectType",
        "jobs share hosts; one that needs whole hosts asks with --exclusive",
        "select/cons_res select/cons_tres cons_res cons_tres",
    ),
    _lost("SchedulerParameters", "the scheduler has none of these; see [scheduler] for what it has"),
    _lost(
        "EnforcePartLimits", "a job beyond its queue's bounds is refused, not kept waiting; tell users", "all any yes"
    ),
    _lost("MaxJobCount", "2,000,000 jobs may wait; to lower that, set cluster.max_pending"),
    _OVERTIME,
    _ROOT,
    _lost("PreemptExemptTime PreemptParameters", "a job of any age can be preempted; see preempt_grace", "0 -1"),
    _lost(
        "Prolog",
        "each worker has its own; set prolog in worker.toml, and have the script read HASCHED_JOB_ID and the like",
    ),
    _lost(
        "Epilog",
        "each worker has its own; set epilog in worker.toml, and have the script read HASCHED_JOB_ID and the like",
    ),
    _lost(
        "PrologEpilogTimeout PrologTimeout EpilogTimeout", "each worker has its own; set script_timeout in worker.toml"
    ),
    _lost(
        "HealthCheckProgram", "each worker has its own; set health_check in worker.toml; its failure drains the host"
    ),
    _lost(
        "HealthCheckInterval HealthCheckNodeState",
        "each worker has its own; set health_interval in worker.toml",
        "0 any",
    ),
    _lost("TmpFS", "each worker has its own; set tmp_dir in worker.toml", "/tmp"),
    _lost(
        "TaskProlog TaskEpilog SrunProlog SrunEpilog",
        "there is no default; give srun --task-prolog, --task-epilog, --prolog or --epilog",
    ),
    _lost(
        "PrologSlurmctld EpilogSlurmctld ResvProlog ResvEpilog SlurmctldPrimaryOnProg SlurmctldPrimaryOffProg "
        "UnkillableStepProgram RebootProgram",
        "no such program is run; use a worker's prolog or epilog, or a [notify] receiver",
    ),
    _lost(
        "JobSubmitPlugins CliFilterPlugins CliFilterParameters",
        "Slurm's plugins do not run here; write it as a submit rule (docs/programs/plugins.md)",
    ),
    Row("MailProg", "mail.server"),
    Row("MailDomain", "mail.domain"),
    Row("ResumeProgram", "pools.*.start", _POOLS),
    Row("SuspendProgram", "pools.*.stop", _POOLS),
    *_POWER,
    _lost("ResumeFailProgram", "a pool runs its stop command for a host that does not join; put this there"),
    _lost("ResumeRate SuspendRate", "a pool runs up to 50 commands at a time; to go slower, have them wait", "0"),
    _lost(
        "SuspendExcNodes SuspendExcParts SuspendExcStates",
        "every idle host of a pool is stopped; join those that must stay as plain workers, and lower the pool's max",
    ),
    _lost("UsePAM", "no PAM session is opened for a job; set limits on the worker's unit", _NO),
    _lost(
        "PrologFlags X11Parameters",
        "there are no such flags, and X11 is not forwarded; for logins only with a job, see docs/operators/workers.md",
    ),
    _lost("PrivateData", "it hides nothing here; docs/operators/security.md says what users see of each other", "none"),
    _lost("PropagateResourceLimits PropagateResourceLimitsExcept", "all are passed on; see sbatch --propagate"),
    _lost("PropagatePrioProcess VSizeFactor", "jobs get neither; use nice or ulimit in the job", "0"),
    _lost("JobFileAppend", "a first attempt truncates its output; use --open-mode=append", "0"),
    _lost("KillOnBadExit WaitTime", "there is no default; use srun -K or -W", "0"),
    _lost("RequeueExit RequeueExitHold", "no exit code requeues a job; use --retries"),
    _lost("DependencyParameters", "a job whose dependency can never be met is cancelled", "kill_invalid_depend"),
    _lost("FirstJobId MaxJobId", "ids count up from 1, so output files can meet Slurm's old ones; move those"),
    _lost("MaxTasksPerNode MaxStepCount MaxNodeCount MaxBatchRequeue", "there is no such bound; see [limits]"),
    _lost("InactiveLimit ResvOverRun", "no job is ended for this; give the queues a max_time", "0"),
    _lost("ReturnToService", "a host that comes back takes work again; drain it to prevent that", "2"),
    _lost(
        "TopologyPlugin TopologyParam SwitchType SwitchParameters",
        "the network is not known; give hosts an attribute, and use -R 'same[rack]'",
        "topology/none topology/default topology/flat switch/none",
    ),
    _lost("FederationParameters AccountingStorageExternalHost", "there is one cluster; run one for each"),
    _lost(
        "PlugStackConfig SlurmctldPlugstack BurstBufferType BurstBufferParameters JobContainerType NamespaceType "
        "MCSPlugin MCSParameters NodeFeaturesPlugins PrEpPlugins PrEpParameters CoreSpecPlugin "
        "AllowSpecResourcesUsage CheckpointType JobCheckpointDir ScronParameters TrackWCKey",
        "Slurm's plugins do not run here; see whether a prolog or docs/programs/plugins.md serves",
        f"{_NO} checkpoint/none job_container/none mcs/none core_spec/none",
    ),
    _lost(
        "CpuFreqDef CpuFreqGovernors GpuFreqDef PowerPlugin PowerParameters AcctGatherEnergyType AcctGatherNodeFreq "
        "AcctGatherProfileType AcctGatherInterconnectType AcctGatherInfinibandType AcctGatherFilesystemType "
        "ExtSensorsType ExtSensorsFreq",
        "power and clock rates are neither set nor measured; use the host's own tools",
    ),
    _lost(
        "JobCompType JobCompLoc JobCompHost JobCompPort JobCompUser JobCompPass JobCompParams",
        "ended jobs are in sacct; to send them elsewhere, add a [notify] receiver",
        "jobcomp/none",
    ),
    _idle(
        "SlurmctldHost SlurmctldAddr ControlMachine ControlAddr BackupController BackupAddr SlurmctldPort SlurmdPort "
        "SrunPortRange SchedulerPort",
        "name the controllers and their ports to 'hasched init'",
    ),
    _idle(
        "SlurmUser SlurmdUser StateSaveLocation SlurmdSpoolDir SlurmctldPidFile SlurmdPidFile PluginDir",
        "'hasched service install' sets up users and folders",
    ),
    _idle(
        "AuthType AuthInfo AuthAltTypes AuthAltParameters CredType CryptoType JobCredentialPrivateKey "
        "JobCredentialPublicCertificate SchedulerAuth HashPlugin TLSType TLSParameters CertmgrType CertmgrParameters",
        "hosts have certificates, and users are known by uid or by token",
    ),
    _idle(
        "AccountingStorageType AccountingStorageHost AccountingStorageBackupHost AccountingStoragePort "
        "AccountingStorageUser AccountingStoragePass AccountingStorageLoc AccountingStorageParameters "
        "AccountingStorageTRES AccountingStoreFlags AccountingStoreJobComment DefaultStorageType DefaultStorageHost "
        "DefaultStoragePort DefaultStorageUser DefaultStoragePass DefaultStorageLoc MaxDBDMsgs MinJobAge "
        "JobAcctGatherType JobAcctGatherFrequency JobAcctGatherParams",
        "the controllers keep the history themselves, for cluster.retention",
    ),
    _idle(
        "SlurmctldDebug SlurmdDebug SlurmctldLogFile SlurmdLogFile SlurmctldSyslogDebug SlurmdSyslogDebug "
        "SlurmSchedLogFile SlurmSchedLogLevel DebugFlags LogTimeFormat",
        "nodes log to the journal, at their log_level",
    ),
    _idle("ProctrackType TaskPlugin TaskPluginParam LaunchType", "workers use cgroups where they can"),
    _idle("MpiDefault MpiParams", "srun serves PMI and PMIx by itself"),
    _idle("GresTypes", "resources need no list of their names"),
    _idle(
        "SlurmctldTimeout MessageTimeout TCPTimeout EioTimeout BatchStartTimeout CompleteWait EpilogMsgTime "
        "GetEnvTimeout KeepAliveTime UnkillableStepTimeout TreeWidth RoutePlugin CommunicationParameters "
        "SlurmctldParameters SlurmdParameters LaunchParameters ReconfigFlags FastSchedule CacheGroups "
        "GroupUpdateForce GroupUpdateTime PriorityCalcPeriod SchedulerTimeSlice SchedulerRootFilter BcastExclude "
        "BcastParameters SbcastParameters InteractiveStepOptions SallocDefaultCommand MemLimitEnforce "
        "MsgAggregationParams DataParserParameters MetricsType",
        "it tunes Slurm's own programs",
    ),
)

PARTITION = (
    Row("PartitionName", "queues.*"),
    Row("Nodes", "queues.*.hosts"),
    Row("Default", "queues.*.default"),
    Row("DefaultTime", "queues.*.default_time"),
    Row("MaxTime", "queues.*.max_time"),
    Row("MaxNodes", "queues.*.max_hosts"),
    Row("MaxCPUsPerNode", "limits.*.cpus"),
    *_MEMORY,
    Row("AllowGroups RootOnly", "queues.*.users"),
    Row("AllowAccounts DenyAccounts", "queues.*.projects"),
    Row("State", "queues.*.open"),
    Row("PriorityTier Priority", "queues.*.priority"),
    _PREEMPT_MODE,
    Row("GraceTime", "queues.*.preempt_grace"),
    Row("LLN", "queues.*.host_policy"),
    Row("TRESBillingWeights", "scheduler.weights"),
    Row("QOS", "limits.*.queues", "no dump defines it; copy its limits from 'sacctmgr show qos' into [limits]"),
    _lost("AllowQos DenyQos", "any QoS may be named; set the queue's users, or the QoS's", "all"),
    _lost("PriorityJobFactor", "a queue's priority is strict; set it if this queue should always go first"),
    _lost(
        "OverSubscribe Shared ExclusiveUser ExclusiveTopo",
        "jobs share hosts, and never CPUs; for whole hosts, jobs or a submit rule ask for --exclusive",
        f"{_NO} force:1",
    ),
    _lost("MinNodes", f"a job may have any number of hosts; set min_tasks, or {_RULE}", "0 1"),
    _lost("AllocNodes ReqResv MaxCPUsPerSocket", f"there is no such bound; {_RULE}", f"all unlimited {_NO}"),
    _lost("Hidden", "everybody sees every queue; set its users to keep jobs out", _NO),
    _lost("Alternate", "no job moves by itself; submit with -p FIRST,SECOND"),
    _OVERTIME,
    _ROOT,
    _lost("SelectTypeParameters CpuBind Topology", "CPUs are given out by the thread; use srun --cpu-bind"),
    *_POWER,
    _lost("PowerDownOnIdle", "a pool's host stops after the pool's idle_after; lower that", _NO),
)

NODE = (
    Row("NodeName", "hosts.*"),
    Row("Features Feature", "hosts.*.tags"),
    Row("Gres", "hosts.*.resources"),
    Row("Weight", "queues.*.request"),
    Row(
        "CPUs Procs Boards Sockets SocketsPerBoard CoresPerSocket ThreadsPerCore CoreSpecCount RealMemory MemSpecLimit",
        "hosts.*.attributes",
    ),
    Row("State", "pools.*", "a host works once it joins; drain it to prevent that", same="unknown idle"),
    _lost("NodeHostname", "a worker has its host's name; to keep Slurm's, use 'hasched join --name'"),
    _lost("NodeAddr", "other hosts reach a worker by its name; if they cannot, set address in worker.toml"),
    _lost(
        "CpuSpecList CpuBind RestrictedCoresPerGPU",
        "no core is set aside or bound; set cpus in worker.toml, or use srun --cpu-bind",
    ),
    _idle(
        "Port BcastAddr Reason TRESWeights Topology Parameters", "a worker dials the controllers, and has no such key"
    ),
    _idle("TmpDisk", "workers report their free space"),
)

NODE_SET = (Row("NodeSet Nodes Feature Features", "groups.hosts.*"),)

GRES = (
    Row("NodeName Name Type Count File", "hosts.*.resources"),
    _lost("AutoDetect", "only NVIDIA's GPUs are detected; declare others with gpus in worker.toml", "nvml nvidia"),
    _lost("MultipleFiles", "MIG instances are detected; declare other GPUs' files with gpus in worker.toml"),
    _idle("Cores CPUs Links Flags", "workers detect each GPU's NUMA node and links, and set its variables"),
)

_PER_JOB = "MaxTRESPerJob MaxTRES MaxTRESPerNode MaxNodesPerJob MaxNodes MaxCPUsPerJob MaxCPUs MinTRESPerJob"
_OF_BOTH = (
    Row("GrpTRES GrpJobs GrpCPUs GrpMemory GrpMem", "limits.*"),
    Row("GrpTRESMins GrpCPUMins", "budgets.*"),
)
_UNCOUNTED = (
    _lost(
        f"{_PER_JOB} MaxTRESMins MaxTRESMinsPerJob MaxCPUMinsPerJob",
        f"only queues bound one job; set their bounds, or {_RULE}",
    ),
    _lost(
        "MaxSubmitJobs MaxSubmit GrpSubmitJobs GrpSubmit MaxSubmitJobsPU MaxSubmitJobsPerUser MaxSubmitJobsPA "
        "MaxSubmitJobsPerAccount MaxJobsAccrue GrpJobsAccrue MaxJobsAccruePU MaxJobsAccruePA MinPrioThreshold",
        "waiting jobs are not capped, and a flood delays no other user; cap running ones in [limits]",
    ),
    _lost(
        "GrpNodes GrpWall GrpTRESRunMins MaxTRESRunMins GrpCPURunMins MaxNodesPerUser MaxTRESRunMinsPU "
        "MaxTRESRunMinsPA",
        "that is not counted; cap CPUs or GPUs in [limits], or their hours in [budgets]",
    ),
)

ASSOCIATION = (
    Row("Account Parent Cluster", "projects.*.parent"),
    Row("User Partition", "projects.*.users"),
    Row("DefaultAccount", "users.*.project"),
    Row("Fairshare Shares Share", "projects.*.shares"),
    *_OF_BOTH,
    Row("MaxJobs", "limits.*.jobs"),
    Row("QOS", "qos.*.users"),
    _lost("DefaultQOS", "a job has a QoS only if it names one; set SBATCH_QOS for these users", "normal"),
    _lost("MaxWallDurationPerJob MaxWall", f"only queues bound the time; set their max_time, or {_RULE}"),
    _lost("Priority", "users have no priority; give them shares, or a QoS", "0"),
    _lost("AdminLevel Coordinator", "an admin is who has such a token; see 'hasched token create'", "none"),
    *_UNCOUNTED,
    _idle("Description Organization Comment Classification WCKeys DefaultWCKey Flags", "there is no such label"),
)

_NO_QUEUE = "no limit picks jobs by their QoS; give it a queue, and limit that"
QOS = (
    Row("QOS", "qos.*"),
    Row("Priority", "qos.*.priority"),
    *(row._replace(advice=_NO_QUEUE) for row in _OF_BOTH),
    Row(
        "MaxTRESPU MaxTRESPerUser MaxCPUsPU MaxCPUsPerUser MaxJobs MaxJobsPU MaxJobsPerUser MaxTRESPA "
        "MaxTRESPerAccount MaxJobsPA MaxJobsPerAccount",
        "limits.*.per",
        _NO_QUEUE,
    ),
    Row("MaxWallDurationPerJob MaxWall", "queues.*.max_time", _NO_QUEUE),
    _lost("Preempt PreemptMode PreemptExemptTime GraceTime", "only queues preempt; see their preempts", "cluster off"),
    _lost("UsageFactor UsageThreshold LimitFactor Flags", "all jobs count alike; check what it was for", "1 1.000000"),
    *_UNCOUNTED,
    _idle("Description", "there is no such label"),
)

SCOPES = {
    "": CLUSTER,
    "partitionname": PARTITION,
    "nodename": NODE,
    "nodeset": NODE_SET,
    "gres": GRES,
    "qos": QOS,
    **dict.fromkeys(("cluster", "parent", "account", "user"), ASSOCIATION),
}
_ROWS = {scope: {key.lower(): row for row in rows for key in row.keys.split()} for scope, rows in SCOPES.items()}
KNOWN = frozenset(key for scope in ("", "partitionname", "nodename", "gres") for key in _ROWS[scope])
"""The keys of slurm.conf and gres.conf, in lower case."""


def explain(setting: Setting) -> tuple[Fate, str]:
    if setting.scope == "frontendname":
        return Fate.LEFT_OUT, "there are no front ends; a job's script runs on its first host"
    if (row := _ROWS.get(setting.scope, {}).get(setting.name)) is None:
        spelled = {key.lower(): key for row in SCOPES.get(setting.scope, ()) for key in row.keys.split()}
        hint = nearest(setting.key, spelled.values())
        return Fate.LEFT_OUT, "this key is not known here; " + (hint if hint.endswith("?") else "see what it was for")
    if not setting.value:
        return Fate.NOT_NEEDED, "it is empty"
    if setting.value.lower() in row.same.split():
        return Fate.NOT_NEEDED, "hasched does that anyway"
    if not row.advice:
        return Fate.NOT_NEEDED, "it has no effect: another setting overrides it, or nothing is there for it to act on"
    return row.fate, row.advice
