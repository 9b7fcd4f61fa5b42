import { setTimeout } from "node:timers/promises"
import { vi } from "vitest"
import { Effect, Exit, Fiber } from "#support/effect"
import { runningPools } from "../../src/postgres/start.js"
import { settle } from "./fakePool.js"

/**
 * Views and an operator with side effects that a read's text does not show, as in `SELECT @@@ 'write'`. And `act`, which
 * has none, but may fail or wait for a lock on `gate`.
 */
export const hidingSchema = `
  CREATE TABLE gate ();
  CREATE FUNCTION act(how text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
    IF how = 'block' THEN PERFORM FROM gate; ELSIF how = 'fail' THEN RAISE 'no' USING ERRCODE = 'P0004'; END IF;
    RETURN how;
  END $$;
  CREATE VIEW surroundings AS SELECT nullif(current_setting('app.tenant', true), '') AS tenant, current_user::text AS who,
    current_setting('TimeZone') AS zone, current_setting('search_path') AS path,
    (SELECT count(*)::int FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
      + (SELECT count(*)::int FROM pg_cursors WHERE is_holdable) + (SELECT count(*)::int FROM pg_listening_channels()) AS left_over;
  CREATE TABLE log (n int);
  CREATE SEQUENCE tickets;
  CREATE FUNCTION misbehave(how text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN
    CASE how
      WHEN 'set' THEN PERFORM set_config('app.tenant', 'stranger', false), set_config('TimeZone', 'Asia/Tokyo', false);
      WHEN 'local' THEN PERFORM set_config('search_path', 'nowhere', true);
      WHEN 'role' THEN PERFORM set_config('role', 'guest', false);
      WHEN 'write' THEN INSERT INTO public.log VALUES (1);
      WHEN 'draw' THEN RETURN nextval('public.tickets');
      WHEN 'notify' THEN NOTIFY news;
      WHEN 'lock' THEN PERFORM pg_advisory_lock_shared(7);
      WHEN 'listen' THEN LISTEN news;
      WHEN 'hold' THEN EXECUTE 'DECLARE kept CURSOR WITH HOLD FOR SELECT 1';
      WHEN 'seed' THEN PERFORM setseed(0.5);
      WHEN 'random' THEN RETURN random();
      WHEN 'login' THEN PERFORM set_config('session_authorization', 'guest', false);
      WHEN 'deallocate' THEN EXECUTE 'DEALLOCATE ALL';
      WHEN 'fail' THEN RAISE 'no' USING ERRCODE = 'P0004';
      ELSE NULL;
    END CASE;
    RETURN how;
  END $$;
  CREATE OPERATOR @@@ (RIGHTARG = text, FUNCTION = misbehave)`

export const guestRole = "CREATE ROLE guest; GRANT guest TO app"

/** Waits in real time, whatever the clock. */
export const until = (check) => Effect.promise(() => vi.waitFor(check, { timeout: 20_000, interval: 5 }))

/** Runs each statement often enough for the pool to prove and time it, and waits for the proofs. */
export const warmUp = (pool, ...statements) => {
  const atRest = Effect.promise(async () => {
    const sessions = runningPools.get(pool)?.connections() ?? []
    const isProving = ({ wire, failure }) => wire.cleaning && !failure
    while (Effect.runSync(pool.stats).checking > 0 || sessions.some(isProving)) await setTimeout(1)
  })
  const rounds = statements.flatMap((statement) => Array(5).fill(statement))
  return Effect.forEach(rounds, (statement) => Effect.zipRight(statement, atRest), { discard: true })
}

/** Reads of one text in a batch share a transaction. So this replaces each row's `at`, its `now()` and process, by whether another has it. */
export const marked = (rows) =>
  rows.map((row) => {
    if (typeof row?.at !== "string") return row
    const { at, ...rest } = row
    return { ...rest, batched: rows.filter((other) => other?.at === at).length > 1 }
  })

/** Starts the callers in order while the pool is suspended, so that all of them wait. */
export const queueUp = (pool, callers) =>
  Effect.gen(function* () {
    yield* pool.suspend
    const fibers = yield* Effect.forEach(callers, (caller) => Effect.zipLeft(Effect.forkScoped(caller), settle))
    yield* pool.resume
    return fibers
  })

export const joinAll = (fibers) => Effect.map(Effect.forEach(fibers, Fiber.join), marked)

export const together = (pool, callers) => Effect.flatMap(queueUp(pool, callers), joinAll)

export const succeeded = (exits) => exits.filter((exit) => exit && Exit.isSuccess(exit)).length
