-- When each topic was last rung, in microseconds. A sequence is shared at once and takes no row lock.
create sequence {work_rung_at};
create sequence {ended_rung_at};

-- NOTIFY serialises commits across the whole server, so a topic is rung at most every 2 ms.
-- Whoever is woken looks again shortly after, and finds what went unannounced.
create function {ring}(topic text) returns boolean language plpgsql as $$
declare
    moment bigint := date_part('epoch', clock_timestamp()) * 1000000;
    rung_at regclass;
begin
    if topic <> 'cancel' then
        rung_at := case topic when 'work' then '{work_rung_at}'::regclass else '{ended_rung_at}'::regclass end;
        if abs(moment - pg_sequence_last_value(rung_at)) < 2000 then
            return false;
        end if;
        perform setval(rung_at, moment);
    end if;
    perform pg_notify('{schema}', topic);
    return true;
end $$;
