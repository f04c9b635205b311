-- The key that signs lease tokens. It is kept here so that every server accepts every other's.
create table {server_secret} (name text collate "C" primary key, value text not null);
