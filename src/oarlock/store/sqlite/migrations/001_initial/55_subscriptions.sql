create table {subscription} (
    event text not null,
    task text not null,
    options text not null,
    primary key (event, task)
) without rowid;
