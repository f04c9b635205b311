-- Who changed what. A row with a `job_id` is one job's part in a change. `tenant` is the actor's, or empty for an operator.
create table {audit_entry} (
    id bigint generated always as identity primary key,
    at double precision not null,
    actor text not null,
    tenant text collate "C" not null,
    job_id bigint,
    action text not null
);
create index audit_entry_by_job on {audit_entry} (job_id, id);
create index audit_entry_by_tenant on {audit_entry} (tenant, id) where job_id is null;

-- Forms that have been sent, and sessions that have been signed out.
create table {spent_token} (id text collate "C" primary key, expires_at double precision not null, outcome text);
create index spent_token_by_expiry on {spent_token} (expires_at);
