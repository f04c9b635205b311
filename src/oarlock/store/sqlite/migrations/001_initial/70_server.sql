create table {server_secret} (name text primary key, value text not null) without rowid;
