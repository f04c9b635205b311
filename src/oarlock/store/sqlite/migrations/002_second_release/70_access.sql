-- Who changed what. A row with a `job_id` is one job's part in a change. `tenant` is the actor's, or empty for an operator.
create table {audit_entry} (
    id integer primary key,
    at real not null,
    actor text not null,
    tenant text not null,
    job_id integer,
    action text not null
);
create index {audit_entry_by_job} on {audit_entry} (job_id, id);
create index {audit_entry_by_tenant} on {audit_entry} (tenant, id) where job_id is null;

-- Forms that have been sent, and sessions that have been signed out.
create table {spent_token} (id text primary key, expires_at real not null, outcome text) without rowid;
create index {spent_token_by_expiry} on {spent_token} (expires_at);
