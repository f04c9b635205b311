-- Written by `python -m tests.upgrades`. Once its version is released, it must never change.
BEGIN TRANSACTION;
CREATE TABLE oarlock_audit_entry (
    id integer primary key,
    at real not null,
    actor text not null,
    tenant text not null,
    job_id integer,
    action text not null
);
CREATE TABLE oarlock_awaited (
    job_id integer not null,
    awaited_id integer not null,
    primary key (job_id, awaited_id)
) without rowid;
INSERT INTO "oarlock_awaited" VALUES(16,18);
CREATE TABLE oarlock_checkpoint (
    job_id integer not null,
    name text not null,
    kind text not null,
    value text not null, position integer, saved_at real, undo text,
    primary key (job_id, name)
);
INSERT INTO "oarlock_checkpoint" VALUES(16,'create','step','"ACCOUNT"',2,1798671315.135,NULL);
INSERT INTO "oarlock_checkpoint" VALUES(17,'before','step','"BEFORE THE NAP"',2,1798671315.138,NULL);
INSERT INTO "oarlock_checkpoint" VALUES(16,'import','spawn','[18,true]',3,1798671315.14,NULL);
INSERT INTO "oarlock_checkpoint" VALUES(17,'nap','sleep','1798674915.142',3,1798671315.144,NULL);
INSERT INTO "oarlock_checkpoint" VALUES(16,'5c43cd9d0adb3c014f9d7ce845a81cb2','gather','null',4,1798671315.149,NULL);
CREATE TABLE oarlock_declaration (
    task text not null,
    version text not null,
    published_at real not null,
    seen_at real not null,
    takes_more integer not null,
    options text not null,
    args_schema text not null,
    pieces text not null,
    parameters text not null,
    primary key (task, version)
);
CREATE TABLE oarlock_hint (id integer primary key, at real not null, kind text not null, subject text not null);
INSERT INTO "oarlock_hint" VALUES(1,1798758144.003,'limit','daily');
INSERT INTO "oarlock_hint" VALUES(3,1798758144.0,'limit','daily');
INSERT INTO "oarlock_hint" VALUES(4,1798671315.181,'key','overtaken');
CREATE TABLE oarlock_history (
    id integer primary key,
    rank integer not null,
    run_at real not null,
    created_at real not null,
    finished_at real not null,
    claim integer not null,
    attempts integer not null,
    crashes integer not null,
    started_at real,
    delete_at real,
    state text not null,
    queue text not null,
    task text not null,
    tenant text not null,
    reason text,
    timeout real,
    retention real,
    retry text,
    dead_letter text,
    key text,
    lane text,
    flow text,
    parent_id integer,
    meta text,
    last_error text,
    args text not null,
    result text
);
INSERT INTO "oarlock_history" VALUES(1,0,1798671315.052,1798671315.052,1798671315.136,1,1,0,1798671315.13,1799276115.136,'completed','default','do','acme',NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"completed","items":null,"breaks":null}','"COMPLETED"');
INSERT INTO "oarlock_history" VALUES(2,0,1798671315.055,1798671315.055,1798671315.136,1,1,0,1798671315.13,1885071315.136,'completed','default','do','',NULL,NULL,86400000.0,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,'throttled',NULL,NULL,NULL,NULL,NULL,'{"name":"throttled","items":null,"breaks":null}','"THROTTLED"');
INSERT INTO "oarlock_history" VALUES(3,0,1798671315.057,1798671315.057,1798671315.061,0,0,0,NULL,1799276115.061,'cancelled','default','do','','requested',NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"cancelled","items":null,"breaks":null}',NULL);
INSERT INTO "oarlock_history" VALUES(4,0,1798671315.063,1798671315.063,1798671315.141,1,1,0,1798671315.13,NULL,'failed','default','do','','permanent',NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}','dead',NULL,NULL,NULL,NULL,'{"copy_id":19}','Fail: broken','{"name":"failed","items":null,"breaks":"for good"}',NULL);
INSERT INTO "oarlock_history" VALUES(10,0,1798671315.068,1798671315.068,1798671315.127,1,1,0,1798671315.12,NULL,'failed','default','do','','permanent',NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'a0556d22805915c9914282c3e13d6bce','{"limits":[{"name":"line","ordered":true}]}',NULL,NULL,'Fail: broken','{"name":"line 1","items":null,"breaks":"for good"}',NULL);
INSERT INTO "oarlock_history" VALUES(12,0,1798671315.072,1798671315.072,1798671315.129,1,1,0,1798671315.12,1799276115.129,'completed','default','do','',NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'88a237c6d5c7304253e9f21f9299778a','{"limits":[{"name":"daily","rate":100,"per":1.0}]}',NULL,NULL,NULL,'{"name":"daily 1","items":null,"breaks":null}','"DAILY 1"');
INSERT INTO "oarlock_history" VALUES(15,0,1798671315.076,1798671315.076,1798671315.136,1,1,0,1798671315.13,NULL,'completed','default','do','',NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,14,'{"workflow_step":"paid"}',NULL,'{"name":"paid"}','"PAID"');
CREATE TABLE oarlock_imported (
    origin text not null,
    name text not null,
    version text not null,
    job_id integer,
    primary key (origin, name)
) without rowid;
INSERT INTO "oarlock_imported" VALUES('sqlite','176ec4456cbd178a620b697ee9cb8a7b','',NULL);
CREATE TABLE oarlock_job (
    id integer primary key autoincrement,
    rank integer not null,
    run_at real not null,
    created_at real not null,
    claim integer not null default 0,
    attempts integer not null default 0,
    crashes integer not null default 0,
    lone_crashes integer not null default 0,
    cancelling integer not null default 0,
    suspended integer not null default 0,
    lease integer,
    started_at real,
    state text not null,
    queue text not null,
    task text not null,
    tenant text not null,
    blocked_on text,
    expires_at real,
    timeout real,
    retention real,
    retry text,
    dead_letter text,
    key text,
    lane text,
    flow text,
    parent_id integer,
    meta text,
    last_error text,
    args text not null
, append text, handed_back integer);
INSERT INTO "oarlock_job" VALUES(5,0,1.79867488694751477239e+09,1798671315.064,1,1,0,0,0,0,NULL,1798671315.13,'scheduled','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,'ValueError: broken','{"name":"retrying","items":null,"breaks":"for now"}',NULL,0);
INSERT INTO "oarlock_job" VALUES(6,0,1798674915.065,1798671315.065,0,0,0,0,0,0,NULL,NULL,'scheduled','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"delayed","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(7,0,1798671315.065,1798671315.065,0,0,0,0,0,0,NULL,NULL,'ready','paused','do','',NULL,1798674915.065,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"expiring","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(8,0,1798671315.066,1798671315.066,0,0,0,0,0,0,NULL,NULL,'ready','paused','do','',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"paused","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(9,0,1798674915.067,1798671315.067,0,0,0,0,0,0,NULL,NULL,'scheduled','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,'debounced',NULL,NULL,NULL,NULL,NULL,'{"name":"debounced","items":[1],"breaks":null}','items',NULL);
INSERT INTO "oarlock_job" VALUES(11,-5,1798671315.07,1798671315.07,0,0,0,0,0,0,NULL,NULL,'ready','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'*c4082619085e36a5da7f6c281e41528c','{"limits":[{"name":"line","ordered":true}],"group":"g","labels":["x"]}',NULL,NULL,NULL,'{"name":"line 2","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(13,0,1798671315.073,1798671315.073,0,0,0,0,0,0,NULL,NULL,'ready','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'88a237c6d5c7304253e9f21f9299778a','{"limits":[{"name":"daily","rate":100,"per":1.0}]}',NULL,NULL,NULL,'{"name":"daily 2","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(14,0,1798671315.075,1798671315.075,1,1,0,0,0,1,NULL,1798671315.076,'blocked','oarlock.workflows','oarlock.workflow','','steps',NULL,NULL,NULL,NULL,NULL,NULL,'63c1948d1c61fefc9811282f437c08ec','{"workflow":true}',NULL,NULL,NULL,'{"name":"order","steps":[{"name":"paid","spec":{"task":"do"},"args":{"name":"paid"}},{"name":"packed","spec":{"task":"do","delay":3600.0},"args":{"name":"packed"},"after":["paid"]},{"name":"total","spec":{"task":"sum_up"},"after":["packed"]}]}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(16,0,1798671315.079,1798671315.079,1,0,0,0,0,1,NULL,1798671315.13,'blocked','default','onboard','','children',NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{}',NULL,0);
INSERT INTO "oarlock_job" VALUES(17,0,1.79867491514399981504e+09,1798671315.08,1,0,0,0,0,1,NULL,1798671315.13,'scheduled','default','nap','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{}',NULL,0);
INSERT INTO "oarlock_job" VALUES(18,0,1798674915.139,1798671315.139,0,0,0,0,0,0,NULL,NULL,'scheduled','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,16,NULL,NULL,'{"name":"child"}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(19,0,1798671315.141,1798671315.141,0,0,0,0,0,0,NULL,NULL,'ready','dead','do','',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'b891fb30e6a1687ba4fe61bd6e974929','{"labels":["oarlock.dead_letter"]}',NULL,'{"dead_letter_of":4,"source_queue":"default"}',NULL,'{"name":"failed","items":null,"breaks":"for good"}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(20,0,1798674915.147,1798671315.147,0,0,0,0,0,0,NULL,NULL,'scheduled','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,14,'{"workflow_step":"packed"}',NULL,'{"name":"packed","_context":{"paid":"PAID"}}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(21,0,1798671315.173,1798671315.173,1,1,0,0,0,0,2,1798671315.178,'running','last','do','',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'8d368b24a51e94039cb95c2b1270d438','{"limits":[{"name":"one","concurrency":1}]}',NULL,NULL,NULL,'{"name":"running","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(22,0,1798671315.174,1798671315.174,1,1,0,0,0,0,2,1798671315.179,'running','last','do','',NULL,NULL,NULL,NULL,NULL,NULL,'overtaken',NULL,NULL,NULL,NULL,NULL,'{"name":"overtaken","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(23,0,1798671315.181,1798671315.181,0,0,0,0,0,0,NULL,NULL,'blocked','default','do','','key',NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,'overtaken',NULL,NULL,NULL,NULL,NULL,'{"name":"successor","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(24,0,1798671315.182,1798671315.182,0,0,0,0,0,0,NULL,NULL,'ready','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'f56278002fcf4540143fae977a519c76','{"limits":[{"name":"one","concurrency":1}]}',NULL,NULL,NULL,'{"name":"limited","items":null,"breaks":null}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(25,0,1798671315.186,1798671315.186,0,0,0,0,0,0,NULL,NULL,'ready','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,'defaultdo{"group":"g"}','{"group":"g"}',NULL,NULL,NULL,'{"name": "by SQL"}',NULL,NULL);
INSERT INTO "oarlock_job" VALUES(26,0,1798671315.187,1798671315.187,0,0,0,0,0,0,NULL,NULL,'ready','default','do','',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"name":"ready","items":null,"breaks":null}',NULL,NULL);
CREATE TABLE oarlock_job_error (
    job_id integer not null,
    claim integer not null,
    attempt integer not null,
    at real not null,
    type text not null,
    message text not null,
    traceback text,
    primary key (job_id, claim)
);
INSERT INTO "oarlock_job_error" VALUES(10,1,1,1798671315.126,'Fail','broken','Traceback');
INSERT INTO "oarlock_job_error" VALUES(5,1,1,1798671315.141,'ValueError','broken','Traceback');
INSERT INTO "oarlock_job_error" VALUES(4,1,1,1798671315.141,'Fail','broken','Traceback');
CREATE TABLE oarlock_job_key (
    tenant text not null,
    kind text not null,
    key text not null,
    job_id integer,
    expires_at real,
    primary key (key, kind, tenant)
) without rowid;
INSERT INTO "oarlock_job_key" VALUES('acme','idempotency','once',1,NULL);
INSERT INTO "oarlock_job_key" VALUES('','throttle','throttled',2,1885071315.055);
CREATE TABLE oarlock_job_progress (job_id integer primary key, value text not null);
CREATE TABLE oarlock_lane (
    id text primary key,
    rank integer not null,
    turn_at real not null,
    opened_at real not null,
    queue text not null,
    task text not null,
    tenant text not null,
    group_name text not null,
    gate text,
    flow text,
    job_id integer not null default 0
);
INSERT INTO "oarlock_lane" VALUES('*c4082619085e36a5da7f6c281e41528c',-5,1798671315.071,1798671315.155,'default','do','','g','line','{"limits":[{"name":"line","ordered":true}],"group":"g","labels":["x"]}',11);
INSERT INTO "oarlock_lane" VALUES('88a237c6d5c7304253e9f21f9299778a',0,1798671315.073,1.79867131512000179294e+09,'default','do','','','daily','{"limits":[{"name":"daily","rate":100,"per":1.0}]}',13);
INSERT INTO "oarlock_lane" VALUES('b891fb30e6a1687ba4fe61bd6e974929',0,1798671315.141,1798671315.142,'dead','do','','',NULL,'{"labels":["oarlock.dead_letter"]}',19);
INSERT INTO "oarlock_lane" VALUES('f56278002fcf4540143fae977a519c76',0,1798671315.182,1798671315.183,'default','do','','',NULL,'{"limits":[{"name":"one","concurrency":1}]}',24);
INSERT INTO "oarlock_lane" VALUES('defaultdo{"group":"g"}',0,1798671315.186,1798671315.186,'default','do','','g',NULL,'{"group":"g"}',25);
CREATE TABLE oarlock_lease (
    id integer primary key autoincrement,
    kind text not null,
    period real not null,
    started_at real not null,
    renewed_at real not null,
    about text
, schema_version integer);
INSERT INTO "oarlock_lease" VALUES(2,'worker',0.5,1798671315.176,1798671315.176,'{"host":"gone","pid":1,"queues":null,"tasks":["do"],"concurrency":2,"signatures":{},"key_ids":[]}',2);
CREATE TABLE oarlock_limiter (
    id text primary key,
    bound text,
    override text,
    starts text,
    running integer not null default 0,
    changed_at real not null default 0,
    idle_at real not null default 0,
    -- The best of ranks if a lane may be closed on this limit, or else null.
    waiting_rank integer,
    paused_until real not null default 0,
    has_costs integer not null default 0
) without rowid;
INSERT INTO "oarlock_limiter" VALUES('daily','{"name":"daily","rate":100,"per":1.0}','{"rate":1,"per":86400.0}','[[1798671744.0,1.0]]',0,1798671315.13,1798758144.0,-2147483648,0.0,0);
INSERT INTO "oarlock_limiter" VALUES('line','{"name":"line","ordered":true}',NULL,NULL,0,1798671315.155,1798671315.155,-2147483648,0.0,0);
INSERT INTO "oarlock_limiter" VALUES('one','{"name":"one","concurrency":1}',NULL,NULL,1,1798671315.178,1798671315.178,NULL,0.0,0);
CREATE TABLE oarlock_line (limit_id text not null, job_id integer not null, primary key (limit_id, job_id)) without rowid;
INSERT INTO "oarlock_line" VALUES('line',10);
INSERT INTO "oarlock_line" VALUES('line',11);
CREATE TABLE oarlock_migration (
    version integer primary key,
    oldest_reader integer not null,
    applied_at text not null default current_timestamp
);
INSERT INTO "oarlock_migration" VALUES(1,1,'2026-12-30 22:55:14');
INSERT INTO "oarlock_migration" VALUES(2,1,'2026-12-30 22:55:14');
CREATE TABLE oarlock_pause (queue text not null, tenant text not null, until real, by_tenant integer not null default 0, primary key (queue, tenant)) without rowid;
INSERT INTO "oarlock_pause" VALUES('paused','',NULL,0);
CREATE TABLE oarlock_placed (id integer, created integer not null, accepted integer not null, behind integer not null, drops_items integer);
INSERT INTO "oarlock_placed" VALUES(25,1,1,0,NULL);
CREATE TABLE oarlock_queue (
    name text primary key,
    priority integer,
    expires real,
    timeout real,
    retention real,
    retry text,
    dead_letter text
) without rowid;
INSERT INTO "oarlock_queue" VALUES('default',NULL,NULL,NULL,NULL,'{"attempts":3,"delay":3600.0,"backoff":"fixed","factor":2.0,"max_delay":21600.0,"jitter":0.1}',NULL);
CREATE TABLE oarlock_rollup (
    span integer not null,
    tenant text not null,
    at integer not null,
    queue text not null,
    completed integer not null,
    failed integer not null,
    cancelled integer not null,
    retried integer not null,
    timed integer not null,
    delay_sum real not null,
    delay_max real not null,
    duration_sum real not null,
    duration_max real not null,
    primary key (span, tenant, at, queue)
) without rowid;
INSERT INTO "oarlock_rollup" VALUES(60,'',1798671300,'default',4,2,1,1,9,5.41000604629516601562e-01,7.800006866455078125e-02,3.61900709999929404148e-02,1.74585960000115392176e-02);
INSERT INTO "oarlock_rollup" VALUES(60,'acme',1798671300,'default',1,0,0,0,1,7.800006866455078125e-02,7.800006866455078125e-02,8.60209999871131e-05,8.60209999871131e-05);
INSERT INTO "oarlock_rollup" VALUES(900,'',1798670700,'default',4,2,1,1,9,5.41000604629516601562e-01,7.800006866455078125e-02,3.61900709999929404148e-02,1.74585960000115392176e-02);
INSERT INTO "oarlock_rollup" VALUES(900,'acme',1798670700,'default',1,0,0,0,1,7.800006866455078125e-02,7.800006866455078125e-02,8.60209999871131e-05,8.60209999871131e-05);
INSERT INTO "oarlock_rollup" VALUES(7200,'',1798668000,'default',4,2,1,1,9,5.41000604629516601562e-01,7.800006866455078125e-02,3.61900709999929404148e-02,1.74585960000115392176e-02);
INSERT INTO "oarlock_rollup" VALUES(7200,'acme',1798668000,'default',1,0,0,0,1,7.800006866455078125e-02,7.800006866455078125e-02,8.60209999871131e-05,8.60209999871131e-05);
CREATE TABLE oarlock_schedule (
    id integer primary key autoincrement,
    created_at real not null,
    due_at real,
    wake_at real,
    missed_until real not null,
    last_due_at real,
    last_filed_at real,
    last_job_id integer,
    skipped integer not null,
    declared_at real,
    paused integer not null,
    fingerprint text,
    replaced text not null,
    error text,
    tenant text not null,
    name text not null,
    rule text not null,
    tz text not null,
    policy text not null,
    spec text not null,
    args text not null,
    unique (name, tenant)
);
INSERT INTO "oarlock_schedule" VALUES(1,1798671315.046,1798674900.0,1798674900.0,0.0,NULL,NULL,NULL,0,NULL,0,NULL,'',NULL,'','daily','55 08 * * *','Asia/Tokyo','{}','{"task":"do"}','{"name":"scheduled"}');
CREATE TABLE oarlock_secret_argument (task text not null, name text not null, primary key (task, name)) without rowid;
CREATE TABLE oarlock_server_secret (name text primary key, value text not null) without rowid;
CREATE TABLE oarlock_signal (
    id integer primary key,
    job_id integer not null,
    at real not null,
    name text not null,
    value text not null
);
INSERT INTO "oarlock_signal" VALUES(1,16,1798671315.08,'early','1');
CREATE TABLE oarlock_spent_token (id text primary key, expires_at real not null, outcome text) without rowid;
CREATE TABLE oarlock_stream_value (
    job_id integer not null,
    position integer not null,
    run integer not null,
    -- How far its task had come: the last `position` given to a checkpoint.
    checkpoint_position integer not null default 0,
    value text not null,
    primary key (job_id, position)
);
CREATE TABLE oarlock_subscription (
    event text not null,
    task text not null,
    options text not null,
    primary key (event, task)
) without rowid;
INSERT INTO "oarlock_subscription" VALUES('joined','do','{"priority":7}');
CREATE TABLE oarlock_tally (id integer primary key, at real not null, counts text not null);
CREATE TABLE oarlock_total (
    queue text not null,
    measure text not null,
    value real not null,
    changed_at real not null,
    primary key (queue, measure)
) without rowid;
INSERT INTO "oarlock_total" VALUES('default','cancelled',1.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','completed',4.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','delay:0.05',1.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','delay:0.1',8.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','delay_sum',5.41000604629516601562e-01,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','duration:0.005',7.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','duration:0.025',2.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','duration_sum',3.61900709999929404148e-02,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','failed',2.0,1798671315.17);
INSERT INTO "oarlock_total" VALUES('default','retried',1.0,1798671315.17);
CREATE TABLE oarlock_workflow_step (
    workflow_id integer not null,
    first_job integer,
    last_job integer,
    started_at real,
    finished_at real,
    jobs integer not null,
    halts integer not null,
    name text not null,
    state text not null,
    error text,
    result text,
    shared_context text, revision integer not null default 0,
    primary key (workflow_id, name)
);
INSERT INTO "oarlock_workflow_step" VALUES(14,15,15,1798671315.077,1798671315.147,1,1,'paid','completed',NULL,'"PAID"',NULL,3133701772);
INSERT INTO "oarlock_workflow_step" VALUES(14,20,20,1798671315.147,NULL,1,1,'packed','running',NULL,NULL,NULL,3133701772);
CREATE VIEW oarlock_clock as select round((julianday('now') - 2440587.5) * 86400000) / 1000 as now;
CREATE INDEX oarlock_job_ready on oarlock_job (queue, task, rank, run_at) where state = 'ready' and lane is null;
CREATE INDEX oarlock_job_in_lane on oarlock_job (lane, rank, run_at) where state = 'ready' and lane is not null;
CREATE INDEX oarlock_job_scheduled on oarlock_job (run_at) where state = 'scheduled';
CREATE INDEX oarlock_job_blocked on oarlock_job (queue) where state = 'blocked';
CREATE INDEX oarlock_job_running on oarlock_job (lease) where state = 'running';
CREATE INDEX oarlock_job_cancelling on oarlock_job (lease) where cancelling;
CREATE INDEX oarlock_job_expiring on oarlock_job (expires_at) where expires_at is not null and lease is null;
CREATE INDEX oarlock_job_by_key on oarlock_job (key, tenant) where key is not null;
CREATE INDEX oarlock_job_by_parent on oarlock_job (parent_id) where parent_id is not null;
CREATE INDEX oarlock_job_by_tenant on oarlock_job (tenant) where tenant <> '';
CREATE INDEX oarlock_history_to_delete on oarlock_history (delete_at) where delete_at is not null;
CREATE INDEX oarlock_history_unsuccessful on oarlock_history (state) where state <> 'completed';
CREATE INDEX oarlock_history_by_key on oarlock_history (key, tenant) where key is not null;
CREATE INDEX oarlock_history_by_parent on oarlock_history (parent_id) where parent_id is not null;
CREATE INDEX oarlock_history_by_tenant on oarlock_history (tenant) where tenant <> '';
CREATE INDEX oarlock_job_key_by_job on oarlock_job_key (job_id) where kind <> 'key';
CREATE INDEX oarlock_hint_due on oarlock_hint (at);
CREATE VIEW oarlock_any_job as
select
    j.id, j.task, j.queue, j.tenant,
    cast(case when j.lane is not null and j.state = 'ready' and (select gate <> '' from oarlock_lane where id = j.lane)
        then 'blocked' else j.state end as text) as state,
    j.state as stored_state,
    cast(case when j.lane is not null and j.state = 'ready'
        then (select 'limit:' || substr(gate, instr(gate, char(31)) + 1) from oarlock_lane where id = j.lane and gate <> '')
        else j.blocked_on end as text) as blocked_on,
    cast(null as text) as reason, j.cancelling, j.args, cast(null as text) as result, j.rank, j.attempts,
    j.crashes, j.last_error, j.retry, j.timeout, j.key, j.flow, j.parent_id, j.lease, j.meta, j.created_at,
    j.run_at, j.expires_at, j.started_at, cast(null as real) as finished_at
from oarlock_job j
union all
select
    id, task, queue, tenant, state, state, cast(null as text), reason, cast(0 as integer), args, result, rank,
    attempts, crashes, last_error, retry, timeout, key, flow, parent_id, cast(null as integer), meta, created_at,
    run_at, cast(null as real), started_at, finished_at
from oarlock_history;
CREATE VIEW oarlock_jobs as
select
    id, task, queue, state, args, attempts, strftime('%Y-%m-%d %H:%M:%f', run_at, 'unixepoch') as run_at,
    last_error, -rank as priority, nullif(tenant, '') as tenant, key, blocked_on, reason, result, parent_id,
    strftime('%Y-%m-%d %H:%M:%f', created_at, 'unixepoch') as created_at,
    strftime('%Y-%m-%d %H:%M:%f', started_at, 'unixepoch') as started_at,
    strftime('%Y-%m-%d %H:%M:%f', finished_at, 'unixepoch') as finished_at
from oarlock_any_job;
CREATE VIEW oarlock_put (
    rank, run_at, created_at, queue, task, tenant, args, blocked_on, expires_at, timeout, retention, retry,
    dead_letter, key, lane, flow, parent_id, meta,
    line, on_conflict, key_while, append, max_wait, throttle, idempotency_key
) as
select
    null, null, null, null, null, null, null, null, null, null, null, null, null, null, null, null, null, null,
    null, null, null, null, null, null, null
where false;
CREATE VIEW oarlock_line_of_replaced as
select
    j.flow,
    case when j.tenant = '' or json_extract(bound.value, '$.shared') then '' else j.tenant || char(31) end
        || json_extract(bound.value, '$.name') as limit_id
from oarlock_job j, json_each(j.flow, '$.limits') bound
where j.id = (select id from oarlock_placed where accepted and not created) and json_extract(bound.value, '$.ordered');
CREATE VIEW oarlock_enqueue (
    task, args, queue, priority, delay, run_at, retry, timeout, expires, key, on_conflict, key_while, append,
    debounce, max_wait, throttle, idempotency_key, limits, "group", weight, tenant, labels, dead_letter, retention
) as
select
    null, null, null, null, null, null, null, null, null, null, null, null, null,
    null, null, null, null, null, null, null, null, null, null, null
where false;
CREATE VIEW oarlock_enqueued as select id, created from oarlock_placed;
CREATE VIEW oarlock_publish (event, args, tenant) as select null, null, null where false;
CREATE TRIGGER oarlock_publish_event instead of insert on oarlock_publish
begin
    select raise(abort, 'oarlock: event must be text that is not blank')
    where typeof(new.event) <> 'text' or trim(new.event) = '';
    insert into oarlock_enqueue (
        task, args, tenant, queue, priority, delay, retry, timeout, expires, key, on_conflict, key_while, append,
        debounce, max_wait, throttle, idempotency_key, limits, "group", weight, labels, dead_letter, retention
    )
    select
        task, new.args, coalesce(new.tenant, json_extract(options, '$.tenant')),
        json_extract(options, '$.queue'), json_extract(options, '$.priority'), json_extract(options, '$.delay'),
        json_extract(options, '$.retry'), json_extract(options, '$.timeout'), json_extract(options, '$.expires'),
        json_extract(options, '$.key'), json_extract(options, '$.on_conflict'), json_extract(options, '$.key_while'),
        json_extract(options, '$.append'), json_extract(options, '$.debounce'), json_extract(options, '$.max_wait'),
        json_extract(options, '$.throttle'), json_extract(options, '$.idempotency_key'),
        json_extract(options, '$.limits'), json_extract(options, '$.group'), json_extract(options, '$.weight'),
        json_extract(options, '$.labels'), json_extract(options, '$.dead_letter'), json_extract(options, '$.retention')
    from oarlock_subscription where event = new.event order by task;
end;
CREATE VIEW oarlock_cancel (id, key, tenant) as select null, null, null where false;
CREATE TRIGGER oarlock_cancel_jobs instead of insert on oarlock_cancel
begin
    select raise(abort, 'oarlock: cancel takes either an id or a key') where (new.id is null) = (new.key is null);
    update oarlock_job set
        cancelling = true, expires_at = null,
        state = case when lease is null then 'blocked' else state end,
        blocked_on = case when lease is null then 'cancel' end
    where id in (select new.id union all select id from oarlock_job where key = new.key and tenant = coalesce(new.tenant, ''))
        and tenant = coalesce(new.tenant, tenant);
    insert into oarlock_hint (at, kind, subject)
    select (select now from oarlock_clock), 'cancel', id from oarlock_job where (id = new.id or key = new.key) and cancelling;
end;
CREATE INDEX oarlock_schedule_waking on oarlock_schedule (wake_at) where wake_at is not null;
CREATE INDEX oarlock_schedule_by_tenant on oarlock_schedule (tenant, id) where tenant <> '';
CREATE INDEX oarlock_job_workflows on oarlock_job (id) where task = 'oarlock.workflow';
CREATE INDEX oarlock_history_workflows on oarlock_history (id) where task = 'oarlock.workflow';
CREATE INDEX oarlock_signal_by_job on oarlock_signal (job_id, name);
CREATE INDEX oarlock_rollup_by_age on oarlock_rollup (span, at);
CREATE INDEX oarlock_job_troubled on oarlock_job (id) where last_error is not null or substr(meta, 1, 17) = '{"dead_letter_of"';
CREATE INDEX oarlock_lane_by_task on oarlock_lane (queue, task, rank, opened_at) where gate is null;
CREATE INDEX oarlock_lane_by_group on oarlock_lane (queue, rank, group_name, opened_at) where gate is null;
CREATE INDEX oarlock_lane_gated on oarlock_lane (gate, rank, turn_at, job_id) where gate is not null;
CREATE VIEW oarlock_limit_lane (limit_id, lane, lap_lane) as select null, null, null where false;
CREATE TRIGGER oarlock_refuse_old_worker before insert on oarlock_lease when new.kind = 'worker' and new.schema_version is null
begin
    select raise(abort, 'this worker is older than the database''s schema: upgrade Oarlock');
end;
CREATE TRIGGER oarlock_retire_old_worker before update on oarlock_lease when new.kind = 'worker' and new.schema_version is null
begin
    select raise(ignore) where not exists (select 1 from oarlock_job where state = 'running' and lease = new.id);
end;
CREATE VIEW oarlock_announce (id) as select null where false;
CREATE TRIGGER oarlock_announce_job instead of insert on oarlock_announce
begin
    insert into oarlock_hint (at, kind, subject)
    select (select now from oarlock_clock), 'lane', lane from oarlock_job where id = new.id and state = 'ready' and flow glob '{"workflow":*';

    insert into oarlock_lane (id, rank, turn_at, opened_at, queue, task, tenant, group_name, flow, job_id)
    select
        lane, rank, case when json_extract(flow, '$.group') is null then run_at else (select now from oarlock_clock) end, (select now from oarlock_clock),
        queue, task, tenant, coalesce(json_extract(flow, '$.group'), ''), flow, id
    from oarlock_job
    where id = new.id and state = 'ready' and lane is not null and coalesce(flow, '') not glob '{"workflow":*'
    on conflict (id) do update set rank = min(rank, excluded.rank), gate = null
    where gate is not null or excluded.rank < rank;
end;
CREATE TRIGGER oarlock_put_job instead of insert on oarlock_put
begin
    delete from oarlock_placed;
    insert into oarlock_placed (id, created, accepted, behind)
    select
        coalesce(remembered, holder), coalesce(remembered, holder) is null,
        remembered is null and (holder is null or coalesce(new.on_conflict, 'skip') <> 'skip'), underway is not null
    from (
        select remembered, underway, coalesce(waiting, case
            when coalesce(new.on_conflict, 'skip') = 'skip' and new.key_while is not 'waiting' then underway
        end) as holder
        from (select
            (
                select job_id from (
                    select job_id from oarlock_job_key
                    where key = new.idempotency_key and kind = 'idempotency' and tenant = new.tenant
                    union all
                    select job_id from oarlock_job_key
                    where new.throttle and key = new.key and kind = 'throttle' and tenant = new.tenant
                        and expires_at > new.created_at
                )
                where exists (select 1 from oarlock_job where id = job_id) or exists (select 1 from oarlock_history where id = job_id)
            ) as remembered,
            (
                select id from oarlock_job indexed by oarlock_job_by_key
                where key = new.key and tenant = new.tenant and (lease is not null or (suspended and not cancelling))
            ) as underway,
            (
                select id from oarlock_job indexed by oarlock_job_by_key
                where key = new.key and tenant = new.tenant and lease is null and not suspended and not cancelling
                order by blocked_on is 'key' desc, id desc
            ) as waiting
        )
    );

    insert into oarlock_job (
        rank, run_at, created_at, state, queue, task, tenant, args, blocked_on, expires_at,
        timeout, retention, retry, dead_letter, key, append, lane, flow, parent_id, meta
    )
    select
        new.rank, new.run_at, new.created_at,
        case
            when behind or new.blocked_on is not null then 'blocked'
            when new.run_at > new.created_at then 'scheduled' else 'ready'
        end,
        new.queue, new.task, new.tenant, new.args, case when behind then 'key' else new.blocked_on end,
        new.expires_at, new.timeout, new.retention, new.retry, new.dead_letter, new.key, new.append, new.lane,
        new.flow, new.parent_id, new.meta
    from oarlock_placed where created;
    update oarlock_placed set id = last_insert_rowid() where created;
    insert into oarlock_hint (at, kind, subject)
    select new.created_at, 'key', new.tenant || char(31) || new.key from oarlock_placed where created and behind;

    update oarlock_placed set drops_items = (
        select meta like '%"encrypted":"%'
                and (append is not new.append or coalesce(new.meta, '') not like '%"encrypted":"%')
            or not exists (select 1 from json_each(new.args) where key = new.append and type = 'array')
                and exists (select 1 from json_each(args) where key = new.append and type = 'array' and value <> '[]')
        from oarlock_job where id = oarlock_placed.id
    ) where accepted and not created and new.append is not null;

    -- A replacement. What earlier attempts saved belongs to the old arguments.
    delete from oarlock_checkpoint where job_id = (select id from oarlock_placed where accepted and not created);
    delete from oarlock_workflow_step where workflow_id = (select id from oarlock_placed where accepted and not created);
    insert into oarlock_hint (at, kind, subject)
    select new.created_at, 'limit', limit_id from oarlock_line_of_replaced where flow is not new.flow;
    delete from oarlock_line where job_id = (select id from oarlock_placed)
        and limit_id = (select limit_id from oarlock_line_of_replaced where flow is not new.flow);
    update oarlock_job set
        rank = new.rank, queue = new.queue, task = new.task, expires_at = new.expires_at, timeout = new.timeout,
        retention = new.retention, retry = new.retry, dead_letter = new.dead_letter, lane = new.lane,
        append = new.append, flow = new.flow, meta = new.meta,
        attempts = 0, crashes = 0, lone_crashes = 0, last_error = null,
        run_at = min(
            case when new.on_conflict = 'preserve_run_at' and attempts = 0 then run_at else new.run_at end,
            coalesce(created_at + new.max_wait, 9e999)
        ),
        args = coalesce((
            -- Joined as text, which keeps every number and string as it was written.
            select json_set(new.args, later.fullkey, json(case
                when later.value = '[]' then earlier.value
                else substr(earlier.value, 1, length(earlier.value) - 1) || ',' || substr(later.value, 2)
            end))
            from json_each(args) earlier, json_each(new.args) later
            where new.append is not null and earlier.key = new.append and later.key = new.append
                and earlier.type = 'array' and later.type = 'array' and earlier.value <> '[]'
        ), new.args)
    where id = (select id from oarlock_placed where accepted and not created);
    update oarlock_job set state = case when run_at > new.created_at then 'scheduled' else 'ready' end
    where id = (select id from oarlock_placed where accepted and not created) and blocked_on is null;

    insert into oarlock_line (limit_id, job_id)
    select new.line, id from oarlock_placed where accepted and new.line is not null on conflict do nothing;
    insert into oarlock_announce select id from oarlock_placed where accepted and new.lane is not null;
    insert into oarlock_job_key (tenant, kind, key, job_id, expires_at)
    select new.tenant, 'throttle', new.key, id, new.created_at + new.throttle from oarlock_placed
    where accepted and new.throttle
    union all
    select new.tenant, 'idempotency', new.idempotency_key, id, null from oarlock_placed
    where new.idempotency_key is not null
    on conflict do update set job_id = excluded.job_id, expires_at = excluded.expires_at;
end;
CREATE VIEW oarlock_enqueue_as_given as select * from oarlock_enqueue;
CREATE TRIGGER oarlock_check_and_put instead of insert on oarlock_enqueue_as_given
begin
    select raise(abort, 'oarlock: args exceed the limit of 1048576 bytes')
    where length(cast(new.args as blob)) > 1048576;
    select raise(abort, 'oarlock: args and retry must be JSON objects, and limits and labels JSON arrays')
    from (
        select new.args as given, 'object' as kind union all select new.retry, 'object'
        union all select new.limits, 'array' union all select new.labels, 'array'
    )
    where given is not null and case
        when typeof(given) <> 'text' or instr(cast(given as blob), x'00') or not json_valid(given) then true
        else json_type(given) <> kind
    end;

    select raise(abort, 'oarlock: retry has an unknown field, or one out of range')
    from json_each(new.retry)
    where type <> 'null' and not case
        when key = 'backoff' then value in ('exponential', 'linear', 'fixed')
        when key = 'delay' and type = 'array' then json_array_length(value) between 1 and 100 and not exists (
            select 1 from json_each(new.retry, '$.delay') each
            where each.type not in ('integer', 'real') or each.value not between 0 and 3153600000
        )
        when key = 'attempts' then type = 'integer' and value between 1 and 2147483647
        when type not in ('integer', 'real') then false
        when key in ('delay', 'max_delay') then value between 0 and 3153600000
        when key = 'factor' then value between 1 and 1000
        else key = 'jitter' and value between 0 and 1
    end;
    select raise(abort, 'oarlock: a list of retry delays cannot be combined with backoff, factor or max_delay')
    where json_type(new.retry, '$.delay') = 'array' and (
        json_extract(new.retry, '$.backoff') <> 'exponential' or json_extract(new.retry, '$.factor') <> 2
        or json_extract(new.retry, '$.max_delay') <> 21600
    );
    select raise(abort, 'oarlock: a job can have at most 16 limits and 32 labels')
    where json_array_length(new.limits) > 16 or json_array_length(new.labels) > 32;
    select raise(abort, 'oarlock: each of the limits must be a JSON object, and each of the labels a string')
    where exists (select 1 from json_each(new.limits) where type <> 'object')
        or exists (select 1 from json_each(new.labels) where type <> 'text');
    select raise(abort, 'oarlock: one of the limits has an unknown field, or one out of range')
    from json_each(new.limits) bound, json_each(bound.value) field
    where field.type <> 'null' and not case
        when field.key in ('concurrency', 'rate') then field.type = 'integer' and field.value between 1 and 2147483647
        when field.key in ('ordered', 'shared') then field.value in (0, 1)
        when field.key = 'per' then field.type in ('integer', 'real') and field.value between 0.000001 and 3153600000
        when field.key = 'cost' then field.type in ('integer', 'real') and field.value between 0 and 2147483647
        when field.key = 'on_failure' then field.value in ('hold', 'continue')
        else field.key = 'name' and field.type = 'text'
    end;
    select case
        when count(distinct name) < count(name) then raise(abort, 'oarlock: two limits have the same name')
        when count(ordered) > 1 then raise(abort, 'oarlock: a job can have only one ordered limit')
        when max(coalesce(concurrency, rate, ordered) is null)
            then raise(abort, 'oarlock: limits need concurrency, rate or ordered')
        when max(per is not null and rate is null) then raise(abort, 'oarlock: one of the limits has per but no rate')
        when max(ordered and concurrency > 1) then raise(abort, 'oarlock: an ordered limit runs one job at a time')
        when max(ordered and cost <> 1) then raise(abort, 'oarlock: an ordered limit has no cost')
        when max(cost > concurrency or cost > rate) then raise(abort, 'oarlock: a job costs more than its limit can ever fit')
        when max(on_failure = 'continue' and ordered is null) then raise(abort, 'oarlock: on_failure needs an ordered limit')
    end
    from (
        select
            json_extract(value, '$.name') as name, json_extract(value, '$.concurrency') as concurrency,
            json_extract(value, '$.rate') as rate, json_extract(value, '$.per') as per,
            nullif(json_extract(value, '$.ordered'), 0) as ordered, json_extract(value, '$.cost') as cost,
            json_extract(value, '$.on_failure') as on_failure
        from json_each(new.limits)
    );

    select raise(abort, 'oarlock: task, queue, tenant, group, append, dead_letter, labels and the names of limits must be 1 to 255 bytes of UTF-8, and key and idempotency_key 1 to 1024, not blank and free of control characters')
    from (
        select coalesce(new.task, '') as name, 255 as most
        union all select new.queue, 255 union all select new.tenant, 255 union all select new."group", 255
        union all select new.append, 255 union all select new.dead_letter, 255
        union all select new.key, 1024 union all select new.idempotency_key, 1024
        union all select value, 255 from json_each(new.labels)
        union all select coalesce(json_extract(value, '$.name'), ''), 255 from json_each(new.limits)
    )
    where name is not null and case
        when typeof(name) <> 'text' or trim(name) = '' or length(cast(name as blob)) > most
            or instr(cast(name as blob), x'00') then true
        -- SQLite stores any bytes as text. Those that are not UTF-8 do not survive decoding.
        when name glob '*[^ -~]*' then name glob '*[' || char(1, 45, 31, 127, 45, 159) || ']*' or exists (
            with recursive place (n) as (select 1 union all select n + 1 from place where n < length(name))
            select 1 from place where char(unicode(substr(name, n, 1))) <> substr(name, n, 1)
        )
    end;

    select case
        when typeof(new.priority) not in ('integer', 'null') or new.priority not between -2147483648 and 2147483647
            then raise(abort, 'oarlock: priority must be a whole number from -2147483648 to 2147483647')
        when typeof(new.weight) not in ('integer', 'null') or new.weight not between 1 and 1000
            then raise(abort, 'oarlock: weight must be a whole number from 1 to 1000')
        when new.delay not between 0 and 3153600000 or new.retention not between 0 and 3153600000
            then raise(abort, 'oarlock: delay and retention must be seconds, up to 100 years')
        when new.timeout not between 0.000001 and 3153600000 or new.expires not between 0.000001 and 3153600000
            or new.debounce not between 0.000001 and 3153600000 or new.max_wait not between 0.000001 and 3153600000
            or new.throttle not between 0.000001 and 3153600000
            then raise(abort, 'oarlock: timeout, expires, debounce, max_wait and throttle must be seconds, above zero and up to 100 years')
        when new.run_at is not null and not (
            typeof(new.run_at) = 'text' and coalesce(strftime('%Y', new.run_at) between '1970' and '9998', false)
        ) then raise(abort, 'oarlock: run_at must be an ISO 8601 time in the years 1970 to 9998')
        when new.on_conflict not in ('skip', 'replace', 'preserve_run_at')
            then raise(abort, 'oarlock: on_conflict must be skip, replace or preserve_run_at')
        when new.key_while not in ('unfinished', 'waiting')
            then raise(abort, 'oarlock: key_while must be unfinished or waiting')
        when new.key is null and coalesce(new.on_conflict, new.key_while, new.append, new.debounce, new.throttle) is not null
            then raise(abort, 'oarlock: on_conflict, key_while, append, debounce and throttle have no meaning without key')
        when (new.delay is not null) + (new.run_at is not null) + (new.debounce is not null) > 1
            then raise(abort, 'oarlock: delay, run_at and debounce cannot be combined')
        when new.debounce and coalesce(new.throttle, new.on_conflict) is not null
            then raise(abort, 'oarlock: debounce cannot be combined with throttle or on_conflict')
        when new.max_wait and not coalesce(new.max_wait >= new.debounce, false)
            then raise(abort, 'oarlock: max_wait needs a shorter debounce')
        when new.append is not null and new.debounce is null and coalesce(new.on_conflict, 'skip') = 'skip'
            then raise(abort, 'oarlock: append needs debounce, replace or preserve_run_at')
        when new.key_while is not null and (new.debounce or new.on_conflict <> 'skip')
            then raise(abort, 'oarlock: key_while applies only to on_conflict skip')
        when new.weight and new."group" is null then raise(abort, 'oarlock: weight has no meaning without group')
        when new.dead_letter = coalesce(new.queue, 'default')
            then raise(abort, 'oarlock: dead_letter cannot be the job''s own queue')
        when new.expires <= coalesce(new.delay, new.debounce) then raise(abort, 'oarlock: the job expires before it is due')
    end;

    insert into oarlock_put (
        rank, run_at, created_at, queue, task, tenant, args, expires_at, timeout, retention, retry, dead_letter,
        key, lane, flow, line, on_conflict, key_while, append, max_wait, throttle, idempotency_key
    )
    select
        -coalesce(new.priority, q.priority, 0), due, now, given.queue, new.task, tenant, coalesce(new.args, '{}'),
        coalesce(now + new.expires, max(due, now) + q.expires), coalesce(new.timeout, q.timeout),
        -- A throttled enqueue answers with this job, which must therefore outlast the period.
        coalesce(max(coalesce(new.retention, q.retention, 604800), new.throttle), new.retention, q.retention),
        coalesce(json_patch('{}', new.retry), q.retry), coalesce(new.dead_letter, q.dead_letter), new.key,
        -- SQLite has no hash function, and any text that tells lanes apart will do.
        given.queue || char(31) || new.task || char(31) || tenant || char(31) || flow, flow,
        (
            select case when tenant = '' or json_extract(value, '$.shared') then '' else tenant || char(31) end
                || json_extract(value, '$.name')
            from json_each(new.limits) where json_extract(value, '$.ordered')
        ),
        case when new.debounce then 'replace' else new.on_conflict end,
        new.key_while, new.append, new.max_wait, new.throttle, new.idempotency_key
    from (
        select
            now, coalesce(new.queue, 'default') as queue, coalesce(new.tenant, '') as tenant,
            coalesce(
                round((julianday(new.run_at) - 2440587.5) * 86400000) / 1000, now + coalesce(new.delay, new.debounce, 0)
            ) as due,
            -- Patching an empty object leaves out the nulls.
            case when coalesce(new.limits, new."group", new.labels) is not null then nullif(json_patch('{}', json_object(
                'limits', json(nullif((
                    select json_group_array(json_patch('{}', json_object(
                        'name', json_extract(value, '$.name'),
                        'concurrency', json_extract(value, '$.concurrency'),
                        'rate', json_extract(value, '$.rate'),
                        'per', coalesce(json_extract(value, '$.per'), json_extract(value, '$.rate') > 0) * 1.0,
                        'ordered', json(case when json_extract(value, '$.ordered') then 'true' end),
                        'shared', json(case when json_extract(value, '$.shared') then 'true' end),
                        'cost', nullif(cast(cost as integer) + (cost > cast(cost as integer)), 1),
                        'on_failure', nullif(json_extract(value, '$.on_failure'), 'hold')
                    )))
                    from (select value, json_extract(value, '$.cost') as cost from json_each(new.limits) order by json_extract(value, '$.name'))
                ), '[]')),
                -- Joining makes it a plain string, even if a JSON function gave it.
                'group', new."group" || '',
                'weight', nullif(new.weight, 1),
                'labels', json(nullif((
                    select json_group_array(value) from (select distinct value from json_each(new.labels) order by value)
                ), '[]'))
            )), '{}') end as flow
        from oarlock_clock limit 1
    ) given
    left join oarlock_queue q on q.name = given.queue;

    select raise(abort, 'oarlock: append would drop the items of the waiting job: give a list, and the same append and encrypt as that job')
    from oarlock_placed where drops_items;
    select raise(abort, 'oarlock: with what is appended, args exceed the limit of 1048576 bytes')
    from oarlock_job where id = (select id from oarlock_placed where accepted and new.append is not null)
        and length(cast(args as blob)) > 1048576;
end;
CREATE TRIGGER oarlock_enqueue_job instead of insert on oarlock_enqueue
begin
    select case
        when typeof(coalesce(new.args, '{}')) <> 'text' or not json_valid(coalesce(new.args, '{}'))
            then raise(abort, 'oarlock: args must be a JSON object')
        when json_extract(options, '$.encrypt')
            then raise(abort, 'oarlock: the task is declared with encrypt, which SQL cannot do')
        when not exists (
            select 1 from oarlock_declaration d where task = new.task and not exists (
                select 1 from json_each(d.parameters) p
                where json_extract(p.value, '$.required') and p.key not in (select key from json_each(new.args))
            ) and not exists (
                select 1 from json_each(new.args) given left join json_each(d.parameters) p on p.key = given.key
                where case when p.key is null then not d.takes_more and substr(given.key, 1, 1) <> '_'
                    else json_type(p.value, '$.types') = 'array'
                        and given.type not in (select value from json_each(p.value, '$.types'))
                end
            )
        ) then raise(abort, 'oarlock: the arguments do not fit the published declaration of the task: one is missing, unknown or of the wrong type')
    end
    from (select options from oarlock_declaration where task = new.task order by published_at desc, version limit 1);

    insert into oarlock_enqueue_as_given
    select
        new.task, new.args,
        coalesce(new.queue, json_extract(declared, '$.queue')),
        coalesce(new.priority, json_extract(declared, '$.priority')),
        coalesce(new.delay, case when new.run_at is null then json_extract(declared, '$.delay') end), new.run_at,
        coalesce(new.retry, json_extract(declared, '$.retry')),
        coalesce(new.timeout, json_extract(declared, '$.timeout')),
        coalesce(new.expires, json_extract(declared, '$.expires')), coalesce(new.key, json_extract(declared, '$.key')),
        coalesce(new.on_conflict, json_extract(declared, '$.on_conflict')),
        coalesce(new.key_while, json_extract(declared, '$.key_while')),
        coalesce(new.append, json_extract(declared, '$.append')),
        coalesce(new.debounce, json_extract(declared, '$.debounce')),
        coalesce(new.max_wait, json_extract(declared, '$.max_wait')),
        coalesce(new.throttle, json_extract(declared, '$.throttle')),
        coalesce(new.idempotency_key, json_extract(declared, '$.idempotency_key')),
        coalesce(new.limits, json_extract(declared, '$.limits')),
        coalesce(new."group", json_extract(declared, '$.group')),
        coalesce(new.weight, json_extract(declared, '$.weight')),
        coalesce(new.tenant, json_extract(declared, '$.tenant')),
        coalesce(new.labels, json_extract(declared, '$.labels')),
        coalesce(new.dead_letter, json_extract(declared, '$.dead_letter')),
        coalesce(new.retention, json_extract(declared, '$.retention'))
    from (
        select json_group_object(option.key, json((
            select group_concat(coalesce(case
                when type = 'text' then value
                when json_type(new.args, json_extract(value, '$.root')) is null then json_extract(value, '$.default')
                else (
                    select case
                        when json_extract(piece.value, '$.is_cost') then case when kind in ('integer', 'real')
                            then cast(found as integer) + (found > cast(found as integer)) end
                        when kind = 'text' then substr(json_quote(found || ''), 2, length(json_quote(found || '')) - 2)
                        when kind in ('integer', 'real') then found
                        when kind = 'true' then 'True' when kind = 'false' then 'False' when kind = 'null' then 'None'
                    end
                    from (
                        select json_type(new.args, json_extract(piece.value, '$.json_path')) as kind,
                            json_extract(new.args, json_extract(piece.value, '$.json_path')) as found
                    )
                )
            end, raise(abort, 'oarlock: a declared key, limit, group, tenant or label cannot be filled in from these arguments: give it too')), '')
            from json_each(option.value) piece
        ))) as declared
        from json_each((select pieces from oarlock_declaration where task = new.task order by published_at desc, version limit 1)) option
        where case option.key
            when 'key' then new.key when 'idempotency_key' then new.idempotency_key when 'group' then new."group"
            when 'tenant' then new.tenant when 'labels' then new.labels when 'limits' then new.limits
        end is null
    );
end;
CREATE INDEX oarlock_workflow_step_by_revision on oarlock_workflow_step (workflow_id, revision);
CREATE INDEX oarlock_workflow_step_running on oarlock_workflow_step (workflow_id) where state = 'running';
CREATE VIEW oarlock_add_to_job_set (job_set, job_id) as select null, null where false;
CREATE TRIGGER oarlock_add_member instead of insert on oarlock_add_to_job_set
begin
    select raise(abort, 'oarlock: the job set has ended, or does not exist') where not exists (
        select 1 from oarlock_job where id = new.job_set and task = 'oarlock.job_set' and blocked_on in ('open', 'members')
    );
    update oarlock_job set parent_id = new.job_set, meta = json_set(coalesce(meta, '{}'), '$.job_set', cast(new.job_set as integer))
    where id = new.job_id and id <> new.job_set and parent_id is null;
end;
CREATE INDEX oarlock_audit_entry_by_job on oarlock_audit_entry (job_id, id);
CREATE INDEX oarlock_audit_entry_by_tenant on oarlock_audit_entry (tenant, id) where job_id is null;
CREATE INDEX oarlock_spent_token_by_expiry on oarlock_spent_token (expires_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('oarlock_schedule',1);
INSERT INTO "sqlite_sequence" VALUES('oarlock_job',26);
INSERT INTO "sqlite_sequence" VALUES('oarlock_lease',2);
COMMIT;
