// A shop's tables, with what a real schema brings to each statement: keys, defaults, a trigger and policies.
export const CUSTOMERS = 2_000
export const PRODUCTS = 2_000
export const CATEGORIES = 50
export const ORDERS = 10_000

const ID = "id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
const TIMES = "created_at timestamptz NOT NULL DEFAULT now(), updated_at timestamptz NOT NULL DEFAULT now()"
const SHOP_ID = "shop_id int NOT NULL DEFAULT 1 REFERENCES shops"

/** For the administrator to run, since policies do not bind a table's owner. */
export const SHOP = `
CREATE TABLE shops (${ID}, name text NOT NULL);
CREATE TABLE customers (${ID}, ${SHOP_ID}, email text NOT NULL UNIQUE, name text NOT NULL, ${TIMES});
CREATE TABLE categories (${ID}, name text NOT NULL);
CREATE TABLE products (${ID}, category_id int NOT NULL REFERENCES categories, name text NOT NULL,
  price numeric(10, 2) NOT NULL CHECK (price >= 0), stock int NOT NULL, details jsonb NOT NULL DEFAULT '{}', ${TIMES});
CREATE TABLE orders (${ID}, ${SHOP_ID}, customer_id int NOT NULL REFERENCES customers,
  status text NOT NULL DEFAULT 'open' CHECK (status IN ('open', 'paid', 'sent')), ${TIMES});
CREATE TABLE order_lines (${ID}, order_id int NOT NULL REFERENCES orders, product_id int NOT NULL REFERENCES products,
  quantity int NOT NULL);
CREATE TABLE cart_items (customer_id int REFERENCES customers, product_id int REFERENCES products,
  quantity int NOT NULL, PRIMARY KEY (customer_id, product_id));
CREATE TABLE reviews (${ID}, product_id int NOT NULL REFERENCES products,
  customer_id int NOT NULL REFERENCES customers, stars int NOT NULL, ${TIMES});
CREATE INDEX ON products (category_id, price);
CREATE INDEX ON orders (customer_id, id);
CREATE INDEX ON order_lines (order_id);
CREATE INDEX ON reviews (product_id);
CREATE VIEW order_totals AS SELECT l.order_id, sum(l.quantity * p.price) AS total
  FROM order_lines l JOIN products p ON p.id = l.product_id GROUP BY l.order_id;

CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.updated_at = now(); RETURN NEW; END $$;
${["customers", "products", "orders"]
  .map((table) => `CREATE TRIGGER touch BEFORE UPDATE ON ${table} FOR EACH ROW EXECUTE FUNCTION touch();`)
  .join("\n")}

CREATE FUNCTION current_shop() RETURNS int LANGUAGE sql STABLE AS $$ SELECT current_setting('app.shop')::int $$;
ALTER TABLE customers ENABLE ROW LEVEL SECURITY;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON customers USING (shop_id = current_setting('app.shop')::int);
CREATE POLICY own ON orders USING (shop_id = current_shop());
ALTER ROLE app SET app.shop = 1;

-- This one changes the session, so whatever calls it must be cleaned after.
CREATE FUNCTION act_as(customer int) RETURNS text LANGUAGE plpgsql
  AS $$ BEGIN RETURN set_config('app.actor', customer::text, false); END $$;

INSERT INTO shops (name) VALUES ('main');
INSERT INTO customers (email, name) SELECT n || '@example.com', 'customer ' || n FROM generate_series(1, ${CUSTOMERS}) n;
INSERT INTO categories (name) SELECT 'category ' || n FROM generate_series(1, ${CATEGORIES}) n;
INSERT INTO products (category_id, name, price, stock)
  SELECT 1 + n % ${CATEGORIES}, 'product ' || n, 1 + n % 97, 1000000 FROM generate_series(1, ${PRODUCTS}) n;
INSERT INTO orders (customer_id) SELECT 1 + n % ${CUSTOMERS} FROM generate_series(1, ${ORDERS}) n;
INSERT INTO order_lines (order_id, product_id, quantity)
  SELECT 1 + n % ${ORDERS}, 1 + n % (${PRODUCTS} - 1), 1 + n % 3 FROM generate_series(1, ${3 * ORDERS}) n;
INSERT INTO reviews (product_id, customer_id, stars)
  SELECT 1 + n % ${PRODUCTS}, 1 + n % (${CUSTOMERS} - 1), 1 + n % 5 FROM generate_series(1, ${5 * PRODUCTS}) n;
GRANT ALL ON ALL TABLES IN SCHEMA public TO app;
ANALYZE`
