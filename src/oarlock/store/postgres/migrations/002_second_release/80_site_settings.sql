-- A function's text is parsed in each session that calls it, and these have backslashes in their literals.
alter function {append_list} set standard_conforming_strings = on;
alter function {checked_name} set standard_conforming_strings = on;
alter function {enqueue_many} set standard_conforming_strings = on;
alter function {with_declaration} set standard_conforming_strings = on;
