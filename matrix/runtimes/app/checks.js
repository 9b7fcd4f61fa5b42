// The short program that every runtime runs. It says what it saw, and the test judges that.
import { Effect } from "effect"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import { PgPool, Pool } from "effect-connection-pool/pg"
import mysql from "mysql2"
import pg from "pg"

const postgres = {
  rows: (result) => result.rows,
  borrow: (pool) => pool.connect(),
  add: "SELECT $1::int + 1 AS n",
  set: "SET app.tenant = 'seven'",
  get: "SELECT nullif(current_setting('app.tenant', true), '') AS tenant",
  sleep: "SELECT pg_sleep(30)"
}
const mariadb = {
  rows: (result) => result[0],
  borrow: (pool) => pool.getConnection(),
  add: "SELECT ? + 1 AS n",
  set: "SET @tenant = 'seven'",
  get: "SELECT @tenant AS tenant",
  sleep: "SELECT SLEEP(30)"
}

const tagOf = (error) => error._tag
const upTo = (count) => Array.from({ length: count }, (_, n) => n)

/** `pool` has one connection. */
const exercise = async ({ rows, borrow, add, set, get }, pool) => {
  const sums = await Promise.all(upTo(20).map(async (n) => rows(await pool.query(add, [n]))[0].n))
  const code = await pool.query("SELECT * FROM missing").catch((error) => error.code)
  const client = await borrow(pool)
  const owner = crypto.randomUUID()
  for (const end of ["COMMIT", "ROLLBACK"]) {
    await client.query("BEGIN")
    await client.query(`INSERT INTO notes VALUES ('${owner}', '${end}')`)
    await client.query(end)
  }
  await client.query(set)
  client.release()
  const stored = rows(await pool.query(`SELECT note FROM notes WHERE owner = '${owner}'`))
  const [{ tenant }] = rows(await pool.query(get))
  await pool.end()
  return { sums, code, stored, tenant }
}

const overfill = async ({ borrow }, pool) => {
  const held = await borrow(pool)
  const refusal = await pool.query("SELECT 1").catch(tagOf)
  held.release()
  await pool.end()
  return refusal
}

const exerciseEffect = async ({ add, set, get, sleep }, making) =>
  Effect.gen(function* () {
    const pool = yield* making
    const owner = crypto.randomUUID()
    const insert = (note) => (connection) => connection.query(`INSERT INTO notes VALUES ('${owner}', '${note}')`)
    const rows = (text, values) => Effect.map(pool.query(text, values), (result) => result.rows)
    const [{ n: sum }] = yield* rows(add, [41])
    yield* pool.transaction(insert("COMMIT"))
    yield* Effect.flip(pool.transaction((it) => Effect.andThen(insert("ROLLBACK")(it), Effect.fail("undo"))))
    const stored = yield* rows(`SELECT note FROM notes WHERE owner = '${owner}'`)
    yield* pool.use((connection) => connection.query(set))
    const [{ tenant }] = yield* rows(get)
    const refusal = yield* Effect.scoped(
      Effect.andThen(pool.get, Effect.flip(pool.use(() => Effect.void, { waitTimeout: 50 })))
    )
    // The only connection is free again only if the server has stopped the statement.
    yield* Effect.ignore(Effect.timeout(pool.query(sleep), 100))
    const [{ n: afterCancel }] = yield* rows(add, [1])
    return { sum, stored, tenant, refusal: tagOf(refusal), afterCancel }
  }).pipe(Effect.scoped, Effect.runPromise)

const encrypts = async (pool) => {
  const { rows } = await pool.query("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
  await pool.end()
  return rows[0].ssl
}

/** `more` has further options for mysql2. */
export const observe = async ({ POSTGRES_URL, POSTGRES_CA, PGBOUNCER_URL, MYSQL_URL }, more = {}) => {
  const forPg = { connectionString: POSTGRES_URL, max: 1 }
  const forMysql = { uri: MYSQL_URL, connectionLimit: 1, ...more }
  const forEffect = { maxSize: 1, waitTimeout: "10 seconds" }
  const withTls = { connectionString: POSTGRES_URL, ssl: { ca: POSTGRES_CA, servername: "localhost" } }
  return {
    tls: { plain: await encrypts(new pg.Pool(withTls)), ours: await encrypts(new Pool(withTls)) },
    pgBouncer: await exercise(postgres, new Pool({ connectionString: PGBOUNCER_URL, max: 1 })),
    postgres: {
      plain: await exercise(postgres, new pg.Pool(forPg)),
      ours: await exercise(postgres, new Pool(forPg)),
      full: await overfill(postgres, new Pool({ ...forPg, waitTimeout: 1_000 })),
      effect: await exerciseEffect(postgres, PgPool.make({ url: POSTGRES_URL, ...forEffect }))
    },
    mysql: {
      plain: await exercise(mariadb, mysql.createPool(forMysql).promise()),
      ours: await exercise(mariadb, createPool(forMysql).promise()),
      full: await overfill(mariadb, createPool({ ...forMysql, waitTimeout: 1_000 }).promise()),
      effect: await exerciseEffect(mariadb, MysqlPool.make({ url: MYSQL_URL, ...forEffect, ...more }))
    }
  }
}
