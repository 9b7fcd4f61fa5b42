import fc from "fast-check"

const small = fc.integer({ min: 1, max: 4 })
const text = fc.constantFrom("00501", "7", "x", "", "é'")
const fixed = (...statements) => statements.map((sql) => fc.constant([sql]))
const taking = (sql, ...values) => fc.tuple(fc.constant(sql), fc.tuple(...values))
const kind = (name, statements) => fc.oneof(...statements).map(([sql, values]) => ({ kind: name, sql, values }))

/**
 * `hides`: leaves something in the session without saying so. `sets`: says so. `looks`: shows what is there.
 * `works`: reads and writes, and may fail. `alters`: changes the schema.
 */
export const postgres = {
  schema: [
    `CREATE DOMAIN positive AS int CHECK (VALUE > 0);
    CREATE SEQUENCE tickets;
    CREATE TABLE orders (id serial PRIMARY KEY, tenant text DEFAULT nullif(current_setting('app.tenant', true), ''),
      amount positive, code int, slot int UNIQUE DEFERRABLE INITIALLY DEFERRED, zone text DEFAULT current_setting('TimeZone'));
    ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON orders USING (tenant IS NOT DISTINCT FROM nullif(current_setting('app.tenant', true), ''));
    CREATE TABLE audit (id serial PRIMARY KEY, n int);
    CREATE FUNCTION audited() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
      PERFORM set_config('app.who', NEW.n::text, false), pg_advisory_lock_shared(NEW.n);
      CREATE TEMP TABLE IF NOT EXISTS scratch (n int); INSERT INTO scratch VALUES (NEW.n);
      IF NEW.n = 4 THEN RAISE 'no'; END IF; RETURN NEW; END $$;
    CREATE TRIGGER audited BEFORE INSERT ON audit FOR EACH ROW EXECUTE FUNCTION audited();
    CREATE VIEW visit AS SELECT set_config('app.who', 'visitor', false), nextval('tickets');
    CREATE TABLE watched AS SELECT 1 AS n;
    ALTER TABLE watched ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY watch ON watched USING (set_config('app.who', 'watcher', false) <> '')`
  ],
  stored: ["SELECT * FROM orders ORDER BY id", "SELECT * FROM audit ORDER BY id", "SELECT last_value FROM tickets"],
  hides: kind("hides", [
    taking("INSERT INTO audit (n) VALUES ($1)", small),
    ...fixed("SELECT * FROM visit", "TABLE watched")
  ]),
  sets: kind("sets", [
    taking("SELECT set_config('app.tenant', $1, false)", fc.constantFrom("a", "b")),
    ...fixed(
      "SET app.tenant = 'a'",
      "SET LOCAL app.tenant = 'b'",
      "SET TimeZone = 'Asia/Tokyo'",
      "SET search_path = nowhere"
    ),
    ...fixed(
      "SET default_transaction_read_only = on",
      "PREPARE p AS SELECT 1",
      "CREATE TEMP TABLE orders (id int)",
      "DEALLOCATE ALL"
    )
  ]),
  looks: kind(
    "looks",
    fixed(
      "SELECT nullif(current_setting('app.who', true), '')",
      "SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid() ORDER BY 1",
      "SELECT * FROM scratch",
      "SELECT lastval()",
      "SELECT currval('tickets')",
      "EXECUTE p"
    )
  ),
  works: kind("works", [
    taking(
      "INSERT INTO orders (amount, code, slot) VALUES ($1, $2, $3) RETURNING *",
      fc.integer({ min: 0, max: 9 }),
      text,
      fc.option(small, { freq: 2 })
    ),
    taking("UPDATE orders SET amount = amount - 1 WHERE id % 4 = $1", small),
    taking("SELECT * FROM orders WHERE code = $1 ORDER BY id", text),
    taking("DELETE FROM orders WHERE slot = $1", small),
    ...fixed(
      "SELECT * FROM orders ORDER BY id",
      "SELECT 1 / 0",
      "SELECT nonsense(",
      "SELECT 1 AS a; SELECT count(*) FROM orders"
    ),
    ...fixed("SELECT 'now'::timestamptz = now()", "SHOW transaction_read_only")
  ]),
  alters: kind(
    "alters",
    fixed(
      "ALTER TABLE orders ALTER code TYPE text",
      "ALTER TABLE orders ALTER code TYPE int USING length(code::text)",
      "ALTER TABLE orders ADD extra int DEFAULT 1",
      "ALTER TABLE orders DROP extra"
    )
  )
}

export const mariadb = {
  schema: [
    "CREATE TABLE tickets (id int AUTO_INCREMENT PRIMARY KEY)",
    `CREATE TABLE orders (id int AUTO_INCREMENT PRIMARY KEY, tenant varchar(9), amount int CHECK (amount > 0), code int,
      slot int UNIQUE, zone varchar(9))`,
    "CREATE TRIGGER stamp BEFORE INSERT ON orders FOR EACH ROW SET NEW.tenant = (SELECT @tenant), NEW.zone = @@time_zone",
    "CREATE TABLE audit (id int AUTO_INCREMENT PRIMARY KEY, n int)",
    `CREATE TRIGGER audited BEFORE INSERT ON audit FOR EACH ROW CASE NEW.n
      WHEN 1 THEN DO @tenant := 'hidden', GET_LOCK('l', 0);
      WHEN 2 THEN CREATE TEMPORARY TABLE IF NOT EXISTS scratch (n int);
      WHEN 3 THEN DO GET_LOCK('l', 0);
      ELSE SET time_zone = '+04:00'; SIGNAL SQLSTATE '45000'; END CASE`,
    "CREATE FUNCTION visited() RETURNS int BEGIN SET time_zone = '+02:00'; INSERT INTO tickets VALUES (); RETURN LAST_INSERT_ID(); END",
    "CREATE VIEW visit AS SELECT visited()"
  ],
  stored: ["SELECT * FROM orders ORDER BY id", "SELECT * FROM audit ORDER BY id", "SELECT * FROM tickets ORDER BY id"],
  hides: kind("hides", [taking("INSERT INTO audit (n) VALUES (?)", small), ...fixed("SELECT * FROM visit")]),
  sets: kind("sets", [
    taking("SET @tenant = ?", fc.constantFrom("a", "b")),
    ...fixed("SET time_zone = '+09:00'", "SET sql_mode = ''", "SET sql_select_limit = 1", "PREPARE p FROM 'SELECT 1'"),
    ...fixed("CREATE TEMPORARY TABLE orders (id int)", "SET NAMES latin1")
  ]),
  looks: kind(
    "looks",
    fixed(
      "SELECT CAST(@tenant AS CHAR) AS tenant, @@time_zone, IS_USED_LOCK('l') = CONNECTION_ID()",
      "SELECT * FROM scratch",
      "SELECT LAST_INSERT_ID()",
      "SELECT @@warning_count"
    )
  ),
  works: kind("works", [
    taking(
      "INSERT INTO orders (amount, code, slot) VALUES (?, ?, ?)",
      fc.integer({ min: 0, max: 9 }),
      text,
      fc.option(small, { freq: 2 })
    ),
    taking("INSERT IGNORE INTO orders (amount, slot) VALUES (1, ?)", small),
    taking("UPDATE orders SET amount = amount - 1 WHERE id % 4 = ?", small),
    taking("SELECT * FROM orders WHERE code = ? ORDER BY id", text),
    taking("DELETE FROM orders WHERE slot = ?", small),
    ...fixed("SELECT * FROM orders ORDER BY id", "SELECT 1 / 0", "SELECT nonsense(")
  ]),
  alters: kind(
    "alters",
    fixed(
      "ALTER TABLE orders MODIFY code varchar(9)",
      "ALTER TABLE orders ADD extra int DEFAULT 1",
      "ALTER TABLE orders DROP extra"
    )
  )
}

const control = (...statements) => kind("controls", fixed(...statements))

/** Statements that only change the session. The pool refuses them outside a loan, where they could not last. */
const onlySets = /^(SET (?!LOCAL)|SELECT set_config|CREATE TEMP|PREPARE |DECLARE .* HOLD|USE |LISTEN )/

/** Loans of every shape, through every entry point in `ways`. */
export const programs = ({ hides, sets, looks, works, alters }, ways, { seed, count }) => {
  const statement = fc.oneof(hides, sets, looks, looks, works, works, works)
  const controlled = fc.oneof(
    { arbitrary: statement, weight: 4 },
    {
      arbitrary: control("BEGIN", "BEGIN", "COMMIT", "/* app */ COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s"),
      weight: 2
    }
  )
  const several = (item) => fc.array(item, { minLength: 1, maxLength: 7 })
  const loan = fc.oneof(
    fc.record({ way: fc.constantFrom(...ways.loans), statements: several(controlled) }),
    fc.record({ way: fc.constant("transaction"), statements: several(statement), fails: fc.boolean() }),
    fc
      .record({
        way: fc.constantFrom(...ways.standalone),
        statements: fc.tuple(fc.oneof(statement, statement, alters))
      })
      .map((loan) => (onlySets.test(loan.statements[0].sql) ? { ...loan, way: ways.loans[0] } : loan))
  )
  return fc.sample(fc.record({ loans: fc.array(loan, { minLength: 25, maxLength: 25 }), queued: fc.boolean() }), {
    seed,
    numRuns: count
  })
}
