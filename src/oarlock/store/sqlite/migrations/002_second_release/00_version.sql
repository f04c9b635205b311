-- `oldest_reader` stays 1, so that producers of the first release can start and enqueue during an upgrade.
insert into {migration} (version, oldest_reader) values (2, 1);
