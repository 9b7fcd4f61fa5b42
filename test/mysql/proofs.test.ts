// A loan of proved reads needs no reset. These check that it gets none, and that nobody can tell.
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "#support/effect"
import { int, mysqlTable } from "drizzle-orm/mysql-core"
import { drizzle } from "drizzle-orm/mysql2"
import { createPool, MysqlPool } from "effect-connection-pool/mysql2"
import { Kysely, MysqlDialect } from "kysely"
import mysql from "mysql2/promise"
import { notRun } from "../support/external.js"
import { ask, useServer } from "../support/live.js"
import { startMariadb } from "../support/mariadb.js"
import { connect, mysqlSql } from "../support/sqlClients.js"
import { COM, startRelay } from "./relay.js"

const server = useServer(
  startMariadb,
  "CREATE TABLE users (id int PRIMARY KEY, name varchar(20)); INSERT INTO users VALUES (1, 'a'), (2, 'b'), (3, 'c')",
  "CREATE TABLE posts (id int PRIMARY KEY, user_id int, KEY (user_id)); INSERT INTO posts VALUES (1, 1), (2, 1), (3, 2)",
  "CREATE TABLE unkeyed (id int); INSERT INTO unkeyed VALUES (1)",
  "CREATE TABLE doubled (id int PRIMARY KEY, twice int AS (id * 2))",
  // It gives what the session had before, and leaves a variable and a lock.
  `CREATE FUNCTION mark() RETURNS int NO SQL BEGIN
    DECLARE had int DEFAULT COALESCE(@x, 0); DO @x := had + 1, GET_LOCK(CONCAT('mark', CONNECTION_ID()), 0); RETURN had; END`,
  "CREATE FUNCTION `sum`(n int) RETURNS int NO SQL RETURN mark()",
  "CREATE VIEW marking AS SELECT 1 AS id, mark() AS had",
  "CREATE DATABASE other; GRANT ALL ON other.* TO app",
  "CREATE TABLE other.users (id int PRIMARY KEY, name varchar(20)); INSERT INTO other.users VALUES (1, 'other')"
)

const READ = "SELECT name AS value FROM users WHERE id = ?"
const LEFT = "SELECT COALESCE(@x + 0, 0) + (1 - IS_FREE_LOCK(CONCAT('mark', CONNECTION_ID()))) AS value"
const methods = ["query", "execute"]

const closing = (make, close) => Effect.acquireRelease(Effect.promise(make), (it) => Effect.promise(() => close(it)))
const plainConnection = closing(
  () => mysql.createConnection(server.url),
  (connection) => connection.end()
)

/** `sent` gives the commands that reach the server during an effect, and just after it. */
const watched = Effect.map(
  closing(
    () => startRelay(server.port, () => () => undefined, {}),
    async (relay) => relay.close()
  ),
  (relay) => ({
    url: server.urlAt(relay.port),
    sent: (effect) =>
      Effect.gen(function* () {
        const before = relay.commands.length
        // A cleaning is sent on the next turn of the event loop and read on a later one, however long a turn takes.
        yield* Effect.zipRight(effect, Effect.replicateEffect(Effect.sleep(2), 5))
        return relay.commands.slice(before)
      })
  })
)
const count = (commands, kind) => commands.filter(({ command }) => command === kind).length

/** Repeats a read until the pool has looked its tables up. */
const warm = (read) => Effect.zipRight(Effect.replicateEffect(read, 12), Effect.sleep(10))

const outcome = (client, method, sql, values) =>
  client[method](sql, values).then(
    ([rows, fields]) => ({
      rows: fields ? rows : rows.affectedRows,
      columns: fields?.map(({ name, columnType }) => [name, columnType])
    }),
    ({ errno, message }) => ({ errno, message })
  )
const on = (connection, method, sql, values) =>
  Effect.promise(() => outcome(connection.client.promise(), method, sql, values))

/** A pool of one connection, which knows `users`, `posts` and `doubled`. */
const warmPool = (options) =>
  Effect.gen(function* () {
    const { url, sent } = yield* watched
    const pool = yield* MysqlPool.make({ url, maxSize: 1, ...options })
    yield* warm(pool.query("SELECT 1 FROM users, posts, doubled, app.users AS again"))
    const run = (method, sql, values) => pool.use((connection) => on(connection, method, sql, values))
    return { pool, sent, run }
  })

describe("a read sends one command, and no reset", () => {
  const promised = (call) => (url) =>
    Effect.map(
      closing(
        async () => createPool({ uri: url, connectionLimit: 1 }),
        (pool) => pool.promise().end()
      ),
      (pool) => Effect.promise(() => call(pool))
    )
  const borrowed = (method) => async (pool) => {
    const connection = await pool.promise().getConnection()
    await connection[method](READ, [1]).finally(() => connection.release())
  }
  const entryPoints = {
    "MysqlPool.query": (url) => Effect.map(MysqlPool.make({ url, maxSize: 1 }), (pool) => pool.query(READ, [1])),
    "MysqlPool.use": (url) => Effect.map(MysqlPool.make({ url, maxSize: 1 }), (pool) => ask(pool, READ, [1])),
    MysqlSql: (url) =>
      Effect.map(connect(mysqlSql.ours, url, { maxSize: 1 }), ({ sql }) => sql`SELECT name FROM users WHERE id = ${1}`),
    "createPool's query": promised((pool) => pool.promise().query(READ, [1])),
    "createPool's execute": promised((pool) => pool.promise().execute(READ, [1])),
    "a borrowed query": promised(borrowed("query")),
    "a borrowed execute": promised(borrowed("execute")),
    Drizzle: promised(
      async (pool) =>
        await drizzle(pool)
          .select()
          .from(mysqlTable("users", { id: int() }))
          .limit(1)
    ),
    Kysely: promised((pool) =>
      new Kysely({ dialect: new MysqlDialect({ pool }) }).selectFrom("users").selectAll().where("id", "=", 1).execute()
    )
  }
  for (const [name, open] of Object.entries(entryPoints))
    it.scopedLive(`through ${name}`, () =>
      Effect.gen(function* () {
        const { url, sent } = yield* watched
        const read = yield* open(url)
        yield* warm(read)
        expect(yield* sent(Effect.replicateEffect(read, 5))).toHaveLength(5)
      })
    )

  it.scopedLive("in a transaction of reads, and for callers who wait behind a write", () =>
    Effect.gen(function* () {
      const { pool, sent } = yield* warmPool()
      expect(yield* sent(pool.transaction(({ query }) => query(READ, [1])))).toHaveLength(3)
      const loans = [ask(pool, "UPDATE users SET id = id"), ...Array(5).fill(ask(pool, READ, [1]))]
      expect(count(yield* sent(Effect.all(loans, { concurrency: "unbounded" })), COM.RESET)).toBe(1)
    })
  )
})

describe("a proved read has the plain driver's rows, columns and plan", () => {
  for (const text of [
    "SELECT 1 + 1",
    "SELECT twice FROM doubled",
    "select `users`.`id`, u2.* from `app`.`users` left join users as u2 on u2.id = users.id + 1 order by 1;",
    "/* tag */ SELECT COUNT(*), MAX(id) FROM posts /* tag */",
    "SELECT 'it''s \\' @x; -- é' AS a, \"b\" AS b FROM users u, posts p WHERE p.user_id = u.id AND u.id IN (1, 2) ORDER BY p.id",
    "SELECT id FROM users WHERE EXISTS (SELECT 1 FROM posts WHERE user_id = users.id) ORDER BY id DESC LIMIT 1",
    "SELECT (SELECT COUNT(*) FROM posts WHERE user_id = u.id) AS n FROM (SELECT id FROM users) u ORDER BY 1",
    "SELECT id FROM users UNION SELECT user_id FROM posts ORDER BY 1",
    "SELECT EXTRACT(YEAR FROM '2020-01-01'), CAST(id AS CHAR(3)) FROM users WHERE id = 1 FOR UPDATE",
    "SELECT ROW_NUMBER() OVER (PARTITION BY user_id ORDER BY id) AS n FROM posts ORDER BY id"
  ])
    it.scopedLive(text, () =>
      Effect.gen(function* () {
        const [{ run, sent }, plain] = yield* Effect.all([warmPool(), plainConnection])
        const compare = (method) =>
          Effect.gen(function* () {
            const expected = yield* Effect.promise(() => outcome(plain, method, text))
            expect([yield* run(method, text), expected.errno]).toEqual([expected, undefined])
          })
        const commands = yield* sent(Effect.forEach(methods, compare))
        expect(count(commands, COM.RESET)).toBe(0)
        const planOf = (sql) => Effect.promise(async () => (await plain.query(`EXPLAIN ${sql}`))[0])
        expect(yield* planOf(commands.find(({ sql }) => sql).sql)).toEqual(yield* planOf(text))
      })
    )
})

describe("is cleaned after, and sent as it is", () => {
  for (const [text, values] of [
    ["SELECT mark() FROM users"],
    ["SELECT `sum`(id) FROM users"],
    ["SELECT 0X1(id) FROM users"],
    ["SELECT app.sum(id) FROM users"],
    ["SELECT sum/**/(id) FROM users"],
    ["SELECT @x := id FROM users"],
    ["SELECT id INTO @x FROM users LIMIT 1"],
    ["SELECT id /*!50000 , mark() */ FROM users"],
    ["SELECT 1 --mark()\nFROM users"],
    ["SELECT '\\'', mark() FROM users WHERE name <> '\\''"],
    ["SELECT LAST_INSERT_ID(id) FROM users"],
    ["SELECT ? FROM users", [mysql.raw("mark()")]],
    ["SELECT * FROM ??", ["marking"]],
    ["SELECT * FROM users, marking"],
    ["SELECT * FROM users JOIN posts ON posts.id IN (1, 2), marking"],
    ["SELECT * FROM users JOIN (posts, marking)"],
    ["SELECT * FROM users STRAIGHT_JOIN marking"],
    ["SELECT * FROM (SELECT 1 FROM users) a, marking"],
    ["SELECT TRIM((SELECT had FROM marking)) AS a FROM users"],
    ["SELECT 1 FROM users WHERE 0 UNION SELECT had FROM marking"],
    ["SELECT * FROM users ORDER BY (SELECT had FROM marking)"],
    ["SELECT had FROM.`marking`"],
    ["SELECT 1e0FROM marking"],
    ["WITH users AS (SELECT * FROM marking) SELECT * FROM users"],
    ["SELECT 1 FROM users; SELECT mark()"],
    ["SELECT (SELECT MAX(id) FROM users)"],
    ["SELECT id FROM users GROUP BY id"],
    ["SELECT id FROM unkeyed"],
    ["SELECT * FROM performance_schema.session_status"],
    ["UPDATE users SET id = id"]
  ])
    it.scopedLive(text, () =>
      Effect.gen(function* () {
        const { pool, run, sent } = yield* warmPool({ multipleStatements: true })
        const commands = yield* sent(
          Effect.replicateEffect(Effect.zipRight(run("query", text, values), Effect.sleep(1)), 8)
        )
        expect(count(commands, COM.RESET)).toBeGreaterThanOrEqual(8)
        expect(commands.filter(({ sql }) => sql.includes("IGNORE INDEX"))).toEqual([])
        expect(yield* ask(pool, LEFT)).toBe(0)
      })
    )

  const setting = (text) => ({ onConnect: ({ query }) => query(text) })
  for (const [what, options] of [
    ['reset: "always"', { reset: "always" }],
    ["Shift JIS", { charset: "sjis_japanese_ci" }],
    ["NO_BACKSLASH_ESCAPES", setting("SET sql_mode = 'NO_BACKSLASH_ESCAPES'")],
    ["the optimizer's trace", setting("SET optimizer_trace = 'enabled=on'")],
    ["a temporary table from onConnect", setting("CREATE TEMPORARY TABLE desk (n int)")]
  ])
    it.scopedLive(`any read with ${what as string}`, () =>
      Effect.gen(function* () {
        const { pool, sent } = yield* warmPool(options)
        expect(count(yield* sent(pool.query(READ, [1])), COM.RESET)).toBeGreaterThan(0)
      })
    )

  it.scopedLive("a read of a table with an @ in a generated column", () =>
    Effect.gen(function* () {
      // Only MariaDB accepts the assignment. The column is not read, because that can crash it after a reset.
      const expression = server.isMariadb ? "@x := id" : "CONCAT(id, '@')"
      yield* server.during(
        `CREATE TABLE assigning (id int PRIMARY KEY, copy char(9) AS (${expression}))`,
        "DROP TABLE assigning"
      )
      const { pool, sent } = yield* warmPool()
      const read = pool.query("SELECT id FROM assigning")
      const commands = yield* sent(Effect.zipRight(warm(read), read))
      expect(commands.filter(({ sql }) => sql.includes("GENERATION_EXPRESSION"))).toHaveLength(1)
      expect(commands.filter(({ sql }) => sql.includes("IGNORE INDEX"))).toEqual([])
      expect(count(commands, COM.RESET)).toBeGreaterThanOrEqual(13)
    })
  )

  it.scopedLive("on MariaDB, a read that draws from a sequence", () =>
    Effect.gen(function* () {
      if (!server.isMariadb) notRun("only MariaDB has sequences")
      yield* server.sql("CREATE SEQUENCE share")
      const { pool } = yield* warmPool()
      yield* pool.query("SELECT NEXT VALUE FOR share")
      expect(yield* ask(pool, "SELECT LASTVAL(share) AS value")).toBe(null)
    })
  )
})

describe.each(methods)("after a proved %s", (method) => {
  it.scopedLive("its own loan sees the rows that it found, and the next does not", () =>
    Effect.gen(function* () {
      const { pool, run } = yield* warmPool()
      const found = (connection) =>
        Effect.map(on(connection, method, "SELECT FOUND_ROWS() AS n"), ({ rows }) => rows[0].n)
      const foundAfter = (text) => pool.use((it) => Effect.zipRight(on(it, method, text), found(it)))
      expect(yield* foundAfter("SELECT id FROM users")).toBe(3)
      for (const look of [pool.use(found), pool.transaction(found), foundAfter("SELECT nothing FROM users")])
        expect(yield* Effect.zipRight(run(method, "SELECT id FROM users"), look)).toBeLessThan(2)
    })
  )

  it.scopedLive("its own loan sees its warning or error, and the next does not", () =>
    Effect.gen(function* () {
      const { pool, run } = yield* warmPool()
      const warnings = ({ query }) => Effect.map(query("SHOW WARNINGS"), ({ rows }) => rows.length)
      for (const text of ["SELECT name + 1 FROM users WHERE id = 1", "SELECT nothing FROM users"]) {
        yield* run(method, READ, [1])
        expect(yield* pool.use((it) => Effect.zipRight(on(it, method, text), warnings(it)))).toBe(1)
        expect(yield* Effect.zipRight(run(method, text), pool.use(warnings))).toBe(0)
      }
    })
  )

  it.scopedLive("the same text follows a later loan's USE and temporary table", () =>
    Effect.gen(function* () {
      for (const [change, value] of [
        ["USE other", "other"],
        ["CREATE TEMPORARY TABLE users SELECT 1 AS id, 'mine' AS name", "mine"]
      ]) {
        const { pool, run } = yield* warmPool()
        yield* run(method, READ, [1])
        const changed = yield* pool.use((it) => Effect.zipRight(it.query(change), on(it, method, READ, [1])))
        expect([changed.rows, (yield* run(method, READ, [1])).rows]).toEqual([[{ value }], [{ value: "a" }]])
      }
    })
  )

  it.scopedLive("an open transaction is rolled back", () =>
    Effect.gen(function* () {
      const { pool, run } = yield* warmPool()
      yield* Effect.exit(pool.use((it) => Effect.zipRight(it.query("BEGIN"), on(it, method, READ, [1]))))
      yield* server.during("INSERT INTO users VALUES (9, 'new')", "DELETE FROM users WHERE id = 9")
      expect((yield* run(method, READ, [9])).rows).toEqual([{ value: "new" }])
    })
  )
})

it.scopedLive("a connection keeps no more than its share of the server's prepared statements", () =>
  Effect.gen(function* () {
    yield* server.during("SET GLOBAL max_prepared_stmt_count = 1000", "SET GLOBAL max_prepared_stmt_count = DEFAULT")
    const { run } = yield* warmPool()
    const counts = []
    for (let n = 0; n < 20; n++) {
      yield* run("execute", `SELECT id + ${n} FROM users`)
      counts.push(Number((yield* server.sql("SHOW GLOBAL STATUS LIKE 'Prepared_stmt_count'"))[0].Value))
    }
    const [{ connections }] = yield* server.sql("SELECT @@max_connections AS connections")
    expect(Math.max(...counts)).toBeGreaterThan(1)
    expect(Math.max(...counts)).toBeLessThanOrEqual(1000 / connections)
  })
)

describe("while another client changes the schema", () => {
  const table = (type, key) =>
    `CREATE TABLE things (id int ${key}, had ${type}); INSERT INTO things VALUES (1, 0), (2, 0)`
  const schemas = [
    table("int", "PRIMARY KEY"),
    table("varchar(5)", "PRIMARY KEY"),
    `${table("int", "PRIMARY KEY")}; ALTER TABLE things ADD more int FIRST`,
    `${table("int", "PRIMARY KEY")}; CREATE TRIGGER marks BEFORE UPDATE ON things FOR EACH ROW DO mark()`,
    table("int", ""),
    "CREATE VIEW things AS SELECT * FROM marking",
    "CREATE VIEW things AS SELECT id, mark() AS had FROM users",
    "CREATE VIEW things AS SELECT id FROM users",
    "DO 0"
  ]
  const change = (schema) =>
    Effect.gen(function* () {
      const [now] = yield* server.sql("SHOW FULL TABLES LIKE 'things'")
      if (now) yield* server.sql(`DROP ${now.Table_type === "VIEW" ? "VIEW" : "TABLE"} things`)
      yield* server.sql(schema)
    })
  const texts = [
    "SELECT * FROM things WHERE id = ?",
    "SELECT had FROM things WHERE id = ?",
    "SELECT name, had FROM users JOIN things USING (id) WHERE id = ?",
    READ
  ]

  for (const method of methods)
    it.scopedLive(`a transaction outlives a table that has become a view: ${method}`, () =>
      Effect.gen(function* () {
        yield* change(schemas[0])
        const { pool, run } = yield* warmPool()
        yield* warm(run(method, texts[1], [1]))
        yield* change(schemas[5])
        const twice = pool.transaction((it) => Effect.replicateEffect(on(it, method, texts[1], [1]), 2))
        expect((yield* twice).map(({ rows }) => rows)).toEqual([[{ had: 0 }], [{ had: 1 }]])
        expect([yield* ask(pool, LEFT), (yield* pool.stats).opened]).toEqual([0, 1])
      })
    )

  for (const seed of [1, 2, 3])
    it.scopedLive(`each loan sees what a new session of the plain driver sees: seed ${seed}`, () =>
      Effect.gen(function* () {
        let state = seed * 7919
        const pick = (list) => list[(state = (state * 48271) % 0x7fffffff) % list.length]
        const sometimes = (times) => pick([true, ...Array(times - 1).fill(false)])
        const plain = yield* plainConnection
        const statement = () =>
          sometimes(6) ? pick([[LEFT], ["UPDATE things SET had = had WHERE id = 1"]]) : [pick(texts), [pick([1, 2])]]
        const loan = (connection) =>
          Effect.gen(function* () {
            yield* Effect.promise(() => plain.reset())
            do {
              if (sometimes(5)) yield* change(pick(schemas))
              const [method, [text, values]] = [pick(methods), statement()]
              const expected = yield* Effect.promise(() => outcome(plain, method, text, values))
              const actual = yield* on(connection, method, text, values)
              expect(actual, `${method} ${text}`).toEqual(expected)
              plain.unprepare(text)
            } while (sometimes(2))
          })
        // A pool stops guarding a name for a while once it has been a view, so each round has a new one.
        const round = Effect.gen(function* () {
          yield* change(schemas[0])
          const { pool, run, sent } = yield* warmPool()
          yield* warm(Effect.forEach(texts, (text) => run("execute", text, [1])))
          expect(yield* sent(run("execute", texts[0], [1]))).toHaveLength(1)
          yield* Effect.all(Array(8).fill(pool.use(loan)), { concurrency: pick([1, 8]) })
          expect((yield* pool.stats).opened).toBe(1)
        })
        yield* Effect.replicateEffect(Effect.scoped(round), 10)
      })
    )
})

it.scopedLive("a kept statement does not give one borrower the types of another's parameters", () =>
  Effect.gen(function* () {
    const pool = yield* MysqlPool.make({ url: server.url, maxSize: 1 })
    const values = [1, "abc", new Date(0), null, "1.5", Buffer.from("b"), true]
    for (const text of [
      "SELECT ? AS x FROM users WHERE id = 1",
      "SELECT id FROM users WHERE name = ?",
      "SELECT IFNULL(?, id) AS x FROM users"
    ]) {
      const run = (value) => pool.use((connection) => on(connection, "execute", text, [value]))
      for (const [index, value] of values.entries()) {
        const fresh = Effect.flatMap(plainConnection, (it) =>
          Effect.promise(() => outcome(it, "execute", text, [value]))
        )
        const expected = yield* Effect.scoped(fresh)
        yield* warm(run(values.at(index - 1)))
        expect((yield* run(value)).rows).toEqual(expected.rows)
      }
    }
  })
)
